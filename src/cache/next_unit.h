#pragma once

#include <cstdint>
#include <span>

#include "core/batch.h"

namespace farspan {

// A reuse unit, and what it follows.
struct NextUnit {
  PageId previous = -1;  // This page ends with the unit before. It is -1 at the start of a sequence.
  std::span<const int32_t> tokens{};
  Salt salt = 0;
};

}  // namespace farspan
