#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace farspan {

// Splits at each separator, and returns the parts without the white space around it.
inline std::vector<std::string_view> split_trimmed(std::string_view whole, std::string_view separators) {
  constexpr std::string_view kSpace = " \t\r\n";
  std::vector<std::string_view> parts;
  for (size_t begin = 0, end = 0; end != std::string_view::npos; begin = end + 1) {
    end = whole.find_first_of(separators, begin);
    std::string_view part = whole.substr(begin, end - begin);
    part = part.substr(0, part.find_last_not_of(kSpace) + 1);
    parts.push_back(part.empty() ? part : part.substr(part.find_first_not_of(kSpace)));
  }
  return parts;
}

// Joins the names with commas.
template <class Names>
std::string joined(const Names& names) {
  std::string list;
  for (const auto& name : names) list.append(list.empty() ? "" : ", ").append(name);
  return list;
}

}  // namespace farspan
