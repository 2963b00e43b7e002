#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <string>

#include "farspan/error.h"

namespace farspan {

// This is out of line, so that fmt's engine is compiled once.
std::string format_packed(fmt::string_view pattern, fmt::format_args args);

template <class... Args>
std::string text(fmt::format_string<const Args&...> pattern, const Args&... args) {
  return format_packed(pattern, fmt::make_format_args(args...));
}

// Throws std::invalid_argument for bad input. Name the argument, the expected and the actual value.
template <class... Args>
[[noreturn]] void refuse(fmt::format_string<const Args&...> pattern, const Args&... args) {
  throw std::invalid_argument(text(pattern, args...));
}

template <class... Args>
void require(bool holds, fmt::format_string<const Args&...> pattern, const Args&... args) {
  if (!holds) refuse(pattern, args...);
}

template <class... Args>
[[noreturn]] void refuse_file(fmt::format_string<const Args&...> pattern, const Args&... args) {
  throw FileError(text(pattern, args...));
}

[[noreturn]] void abort_on_broken_invariant(const char* condition, const char* file, int line);

}  // namespace farspan

// Aborts on a bug that no input can cause. It stays on in release builds.
#define FARSPAN_INVARIANT(condition) \
  ((condition) ? void() : ::farspan::abort_on_broken_invariant(#condition, __FILE__, __LINE__))
