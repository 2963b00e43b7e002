#pragma once

// How much of a difference between two whole runs their rounding explains.

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>

#include "inspect/difference.h"

namespace farspan {

struct Precision {
  // Refuses an unknown one.
  static Precision named(std::string_view name);

  std::string_view name;
  double unit = 0;  // the largest relative error of one stage's own rounding
};

// Finest first. That of float32 is set by the order of its sums, not by one rounding. "16-bit" and "12-bit"
// are Farspan's tuned path, "int8" that with int8 weights or cache, and "fp8" any run with an FP8 cache.
constexpr std::array<Precision, 7> kPrecisions{{{"float32", 0x1p-17},
                                                {"16-bit", 0x1p-11},
                                                {"float16", 0x1p-11},
                                                {"12-bit", 0x1p-10},
                                                {"bfloat16", 0x1p-8},
                                                {"int8", 0x1p-6},
                                                {"fp8", 0x1p-5}}};

// Implementations round the angle of RoPE differently, which shows at far positions.
inline double angle_rounding(int64_t position) { return static_cast<double>(position) * 0x1p-24; }

// Follows two runs in forward order. A stage may add its own rounding, and magnify the errors of the stages
// that it follows from, unless those are faults. Where a near tie has fallen the other way, that token may
// differ widely from then on. So the others are also judged by themselves.
class ErrorGrowth {
 public:
  struct Judgement {
    Allowance allowance;
    std::optional<Coord> first{};
  };

  ErrorGrowth(const Precision& precision, int64_t last_position, std::set<int64_t> linear_layers);

  // Call this for each stage in forward order. `tokens` are those of the difference's rows.
  Judgement judge(std::string_view tap, const Difference& difference, std::span<const int64_t> tokens);
  bool any_tie() const { return !tied_.empty(); }

 private:
  // The largest errors of some stages: of all tokens, and of those that no tie has touched.
  struct Errors {
    void include(const Errors& other);

    Allowance all{};
    Allowance untied{};
  };

  double enter(std::string_view tap);
  bool has_outliers(std::string_view tap) const;
  Errors given_to(std::string_view tap) const;
  Judgement judge_choices(const Allowance& allowance, const Difference& difference,
                          std::span<const int64_t> tokens);

  double unit_;
  int64_t last_position_;
  std::set<int64_t> linear_layers_;
  int64_t first_with_rope_ = 0;  // the first layer that has RoPE
  int64_t layer_ = 0;            // the layer of the last stage
  int64_t attentions_ = 0;       // the attention ops up to that stage
  // Every later stage follows from those before the last attention or the layer's start, but only some follow
  // from each of the recent ones.
  Errors settled_;
  std::map<std::string, Errors> recent_;
  std::set<int64_t> tied_;  // tokens
  double changed_ = 0;      // the fraction of choices that differed, if the last stage was such
};

}  // namespace farspan
