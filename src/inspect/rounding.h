#pragma once

// How much of a difference between two whole runs their rounding explains.

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "inspect/difference.h"

namespace farspan {

struct Precision {
  // Refuses an unknown one.
  static Precision named(std::string_view name);

  std::string_view name;
  double unit = 0;  // the largest relative error of one stage's own rounding
};

// Finest first. That of float32 is set by the order of its sums, not by one rounding. "16-bit" is Farspan's
// tuned path, and "fp8" any run with an FP8 cache.
constexpr std::array<Precision, 5> kPrecisions{
    {{"float32", 0x1p-17}, {"16-bit", 0x1p-11}, {"float16", 0x1p-11}, {"bfloat16", 0x1p-8}, {"fp8", 0x1p-5}}};

// Implementations round the angle of RoPE differently, which shows at far positions.
inline double angle_rounding(int64_t position) { return static_cast<double>(position) * 0x1p-24; }

// Follows two runs in forward order. A stage may add its own rounding, and magnify the error that it is
// given.
class ErrorGrowth {
 public:
  ErrorGrowth(const Precision& precision, int64_t last_position)
      : unit_(precision.unit), last_position_(last_position) {}

  // These two are called for each stage in turn.
  Allowance allowance_for(std::string_view tap);
  void record(const Difference& difference);

  // Whether no more of its choices differ than near ties explain.
  bool explains_choices(const Difference& difference, const Allowance& allowance) const;
  bool any_tie() const { return any_tie_; }

 private:
  double unit_;
  int64_t last_position_;
  int64_t layer_ = 0;    // of the last stage
  Allowance given_{};    // the largest errors so far
  double rerouted_ = 0;  // the share of rows whose choices differed at the last stage
  bool any_tie_ = false;
};

}  // namespace farspan
