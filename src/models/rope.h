#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "checkpoint/config.h"

namespace farspan {

// The rotary position embedding that a config asks for: plain, linear, llama3 or YaRN.
struct RopeConfig {
  enum class Type : uint8_t { plain, linear, llama3, yarn };

  // Reads `rope_parameters`, or the older `rope_theta` and `rope_scaling`.
  static RopeConfig read(const Config& config);
  // The same for a model that rotates a `fraction_of` each head, and whose positions may have several axes.
  // Those are equal for text.
  static RopeConfig read_multimodal(const Config& config);
  static Json fraction_of(const Config& config);
  // These two are for a model with several tables, or one for part of a head.
  static Json options_of(const Config& config);
  static RopeConfig read(const Config& config, const Json& options, const Json& theta, double default_theta);

  // Radians per position of each of width / 2 pairs. Every operation is rounded to f32 as in transformers,
  // since a difference in the last bit grows with the position.
  std::vector<float> frequencies(int64_t width) const;

  // The hf_overrides, as JSON, with the smallest whole factor that allows `length`. Plain RoPE takes YaRN.
  // The other types keep their type and options, since the model was trained with them.
  std::string overrides_for(int64_t length) const;

  Type type = Type::plain;
  double theta = 10000;
  double factor = 1;
  float scale = 1;                  // multiplies cos and sin
  float attn_factor = 1;            // a part of `scale`, by vLLM's name for it
  double softmax_scale_factor = 1;  // multiplies DeepSeek-V3's softmax scale
  int64_t original_positions = 0;   // the length before scaling
  int64_t max_positions = 0;        // and after it
  int64_t native_positions = 0;     // the length that YaRN would start from
  std::string kept_options{};       // what a longer YaRN must repeat, as JSON members, each after a comma
  // A pair that rotates more than `beta_fast` times in the original length is left alone, and one that
  // rotates less than `beta_slow` times is slowed by the whole factor. llama3 calls these high_freq_factor
  // and low_freq_factor.
  double beta_fast = 32;
  double beta_slow = 1;
  bool truncate = true;  // YaRN's ramp begins and ends at whole pairs
  // If there are any, each pair's frequency is also divided by its own. Converted models keep only these of
  // llama3's options.
  std::vector<float> divisors{};
};

}  // namespace farspan
