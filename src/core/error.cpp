#include "core/error.h"

#include <fmt/format.h>

#include <cstdio>
#include <cstdlib>

namespace farspan {

std::string format_packed(fmt::string_view pattern, fmt::format_args args) {
  return fmt::vformat(pattern, args);
}

void abort_on_broken_invariant(const char* condition, const char* file, int line) {
  fmt::print(stderr, "farspan: broken invariant at {}:{}: {}\n", file, line, condition);
  std::abort();
}

}  // namespace farspan
