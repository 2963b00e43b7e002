#pragma once

namespace farspan {

// Names the rounding and the order of every sum. Raise it with any change to the bits of a result.
constexpr int kArithmeticVersion = 5;

}  // namespace farspan
