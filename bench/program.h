#pragma once

#include <fmt/core.h>

#include <charconv>
#include <exception>
#include <span>
#include <string_view>

#include "core/error.h"

namespace farspan::bench {

inline int positive(std::string_view name, std::string_view digits) {
  int value = 0;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), value);
  require(error == std::errc() && end == digits.end() && value > 0, "{} must be a positive integer, got '{}'",
          name, digits);
  return value;
}

inline int run_program(int argc, char** argv, void (*run)(std::span<char*> arguments)) {
  try {
    run(std::span(argv, argc).subspan(1));
    return 0;
  } catch (const std::exception& error) {
    fmt::print(stderr, "{}\n", error.what());
    return 1;
  }
}

}  // namespace farspan::bench
