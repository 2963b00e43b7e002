#include "models/rope.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numbers>
#include <string>
#include <string_view>

#include "core/error.h"
#include "core/integers.h"

namespace farspan {
namespace {

using Type = RopeConfig::Type;

constexpr int64_t kLongest = std::numeric_limits<int32_t>::max();
constexpr double kTwoPi = 2 * std::numbers::pi;

// Any other key might change the result. The last five belong to types that are refused.
constexpr auto kKnownKeys = std::to_array<std::string_view>({"rope_type",
                                                             "type",
                                                             "rope_theta",
                                                             "partial_rotary_factor",
                                                             "factor",
                                                             "original_max_position_embeddings",
                                                             "low_freq_factor",
                                                             "high_freq_factor",
                                                             "beta_fast",
                                                             "beta_slow",
                                                             "truncate",
                                                             "frequency_divisors",
                                                             "attention_factor",
                                                             "attn_factor",
                                                             "extrapolation_factor",
                                                             "mscale",
                                                             "mscale_all_dim",
                                                             "finetuned",
                                                             "max_position_embeddings",
                                                             "short_factor",
                                                             "long_factor",
                                                             "short_mscale",
                                                             "long_mscale",
                                                             "alpha"});
// These change nothing while they are off.
constexpr auto kSwitches =
    std::to_array<std::string_view>({"dynamic", "interleaved", "llama_4_scaling_beta"});
// These deal the pairs to the axes of an image.
constexpr auto kAxesKeys = std::to_array<std::string_view>({"mrope_interleaved", "mrope_section"});

// Reads a positive number within what f32 holds, with room to multiply.
double positive(const Json& value) {
  if (value.number() < 1e-12 || value.number() > 1e18) value.refuse_as_not("a number from 1e-12 to 1e18");
  return value.number();
}

// To transformers, zero means unset in these.
double nonzero_or(const Json& value, double fallback) {
  return value && value.number() != 0 ? positive(value) : fallback;
}

Type read_type(const Json& options) {
  const Json type = options["rope_type"] || !options["type"] ? options["rope_type"] : options["type"];
  if (!type && (!options["factor"] || options["factor"].number() == 1)) return Type::plain;
  const std::string name = type ? type.string() : "";
  if (name == "default" || name == "none") return Type::plain;
  if (name == "linear") return Type::linear;
  if (name == "llama3") return Type::llama3;
  if (name == "yarn") return Type::yarn;
  type.refuse_because("the supported RoPE types are default, linear, llama3 and yarn");
}

void refuse_unsupported(const Json& options) {
  for (const std::string& key : options.keys()) {
    const bool is_off = std::ranges::count(kSwitches, key) > 0 ? options[key].is_off() : !options[key];
    if (!is_off && std::ranges::count(kKnownKeys, key) + std::ranges::count(kAxesKeys, key) == 0) {
      options[key].refuse_because("that RoPE option is not supported");
    }
  }
}

// As in transformers, the key at the top level wins over that among the options, unless an override set
// those.
Json original_length(const Config& config, const Json& options) {
  const std::string key = "original_max_position_embeddings";
  if (!options[key]) return config[key];
  const Json length = config.any_of({key, "rope_scaling." + key, "rope_parameters." + key});
  return length ? length : options[key];
}

double yarn_growth(double factor, double weight) {
  return factor <= 1 ? 1 : 0.1 * weight * std::log(factor) + 1;
}

double yarn_scale(const Json& options, double factor) {
  const double above = nonzero_or(options["mscale"], 0);
  const double below = nonzero_or(options["mscale_all_dim"], 0);
  double scale = above != 0 && below != 0 ? yarn_growth(factor, above) / yarn_growth(factor, below)
                                          : yarn_growth(factor, 1);
  if (options["attn_factor"]) scale *= positive(options["attn_factor"]);
  if (!options["attention_factor"]) return scale;
  // Each engine reads only one of the two.
  const double stated = positive(options["attention_factor"]);
  if (options["attn_factor"] && options["attn_factor"].number() != 1 &&
      std::fabs(scale / stated - 1) > 1e-3) {
    options["attn_factor"].refuse_because(text(
        "that gives a scale of {:.4g}, and attention_factor gives {:.4g}; leave one out", scale, stated));
  }
  return stated;
}

std::string options_to_keep(const Json& options) {
  std::string members;
  for (const char* key : {"beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim",
                          "attention_factor", "attn_factor"}) {
    const bool is_repeated = key == std::string_view("attn_factor") && options["attention_factor"];
    if (options[key] && !is_repeated) members += text(R"(, "{}": {})", key, options[key].dump());
  }
  return members;
}

int64_t stretched(int64_t length, double factor) {
  return static_cast<int64_t>(std::min<double>(static_cast<double>(length) * factor, kLongest));
}

float f32(double value) { return static_cast<float>(value); }

float llama3_frequency(const RopeConfig& rope, float plain) {
  const auto length = static_cast<double>(rope.original_positions);
  const float wavelength = 1 / plain * f32(kTwoPi);
  if (wavelength < f32(length / rope.beta_fast)) return plain;
  if (wavelength > f32(length / rope.beta_slow)) return plain / f32(rope.factor);
  const float rotations = 1 / wavelength * f32(length);
  const float kept = (rotations - f32(rope.beta_slow)) / f32(rope.beta_fast - rope.beta_slow);
  return (1 - kept) * plain / f32(rope.factor) + kept * plain;
}

// `period` is the inverse of the pair's plain frequency.
float yarn_frequency(const RopeConfig& rope, float period, double pair, double width) {
  const auto pair_with = [&](double rotations) {
    return width * std::log(static_cast<double>(rope.original_positions) / (rotations * kTwoPi)) /
           (2 * std::log(rope.theta));
  };
  const double fast = pair_with(rope.beta_fast);
  const double slow = pair_with(rope.beta_slow);
  const double first = std::max(rope.truncate ? std::floor(fast) : fast, 0.0);
  double last = std::min(rope.truncate ? std::ceil(slow) : slow, width - 1);
  if (last == first) last += 0.001;
  const float kept = 1 - std::clamp((f32(pair) - f32(first)) / f32(last - first), 0.0F, 1.0F);
  return 1 / (f32(rope.factor) * period) * (1 - kept) + 1 / period * kept;
}

}  // namespace

Json RopeConfig::options_of(const Config& config) {
  const Json options = config.any_of({"rope_scaling", "rope_parameters"});
  return options && options.keys().empty() ? config["rope_parameters"] : options;
}

Json RopeConfig::fraction_of(const Config& config) {
  return config.any_of({"rope_scaling.partial_rotary_factor", "rope_parameters.partial_rotary_factor",
                        "partial_rotary_factor"});
}

RopeConfig RopeConfig::read(const Config& config) {
  const Json fraction = fraction_of(config);
  if (fraction && fraction.number() != 1) fraction.refuse_because("RoPE on part of a head is not supported");
  const Json options = options_of(config);
  for (const std::string_view key : kAxesKeys) {
    if (!options[key].is_off()) options[key].refuse_because("that RoPE option is not supported");
  }
  return read_multimodal(config);
}

RopeConfig RopeConfig::read_multimodal(const Config& config) {
  // Scaling that replaces rope_parameters keeps the model's theta.
  return read(config, options_of(config),
              config.any_of({"rope_scaling.rope_theta", "rope_parameters.rope_theta", "rope_theta"}), 10000);
}

RopeConfig RopeConfig::read(const Config& config, const Json& options, const Json& theta,
                            double default_theta) {
  RopeConfig rope{.type = read_type(options), .theta = default_theta};
  refuse_unsupported(options);
  if (theta) {
    rope.theta = positive(theta);
    if (rope.theta <= 1) theta.refuse_as_not("above 1");
  }
  const int64_t positions = config["max_position_embeddings"].integer(1, kLongest);
  const Json original = original_length(config, options);
  rope.original_positions = original ? original.integer(1, kLongest) : positions;
  rope.max_positions = rope.native_positions = positions;

  switch (rope.type) {
    case Type::plain:
      break;
    case Type::linear:
      rope.factor = positive(options["factor"]);
      rope.max_positions = std::max(positions, stretched(rope.original_positions, rope.factor));
      break;
    case Type::llama3:
      rope.factor = positive(options["factor"]);
      rope.beta_slow = positive(options["low_freq_factor"]);
      rope.beta_fast = positive(options["high_freq_factor"]);
      if (rope.beta_fast <= rope.beta_slow) {
        options["high_freq_factor"].refuse_as_not("above low_freq_factor");
      }
      break;
    case Type::yarn:
      rope.factor = options["factor"].is_written() && !options["factor"]
                        ? static_cast<double>(positions) / static_cast<double>(rope.original_positions)
                        : positive(options["factor"]);
      rope.scale = f32(yarn_scale(options, rope.factor));
      rope.attn_factor = f32(nonzero_or(options["attn_factor"], 1));
      if (const Json blend = options["extrapolation_factor"]; blend && blend.number() != 1)
        blend.refuse_because("only 1 is supported");
      rope.beta_fast = nonzero_or(options["beta_fast"], rope.beta_fast);
      rope.beta_slow = nonzero_or(options["beta_slow"], rope.beta_slow);
      rope.truncate = options["truncate"].boolean_or(true);
      rope.native_positions = rope.original_positions;
      rope.kept_options = options_to_keep(options);
      rope.max_positions = std::max(positions, stretched(rope.original_positions, rope.factor));
      break;
  }
  if (const Json divisors = options["frequency_divisors"]) {
    for (const Json& divisor : divisors.items()) rope.divisors.push_back(f32(positive(divisor)));
    rope.kept_options += text(R"(, "frequency_divisors": {})", divisors.dump());
  }
  rope.softmax_scale_factor = std::pow(yarn_growth(rope.factor, nonzero_or(options["mscale_all_dim"], 0)), 2);
  return rope;
}

std::string RopeConfig::overrides_for(int64_t length) const {
  if (type == Type::llama3) {
    // This type's factor does not set the length.
    const int64_t times = ceil_div(length, max_positions);
    return text(
        R"({{"max_position_embeddings": {}, "rope_scaling": {{"rope_type": "llama3", "factor": {}, )"
        R"("original_max_position_embeddings": {}, "low_freq_factor": {}, "high_freq_factor": {}}}}})",
        stretched(max_positions, static_cast<double>(times)), factor * static_cast<double>(times),
        original_positions, beta_slow, beta_fast);
  }
  const int64_t start = type == Type::linear ? original_positions : native_positions;
  return text(R"({{"rope_scaling": {{"rope_type": "{}", "factor": {}.0, )"
              R"("original_max_position_embeddings": {}{}}}}})",
              type == Type::linear ? "linear" : "yarn", ceil_div(length, start), start, kept_options);
}

std::vector<float> RopeConfig::frequencies(int64_t width) const {
  require(divisors.empty() || std::ssize(divisors) == width / 2,
          "RoPE has {} pairs of channels, but there are {} frequency_divisors (rope_freqs)", width / 2,
          divisors.size());
  std::vector<float> result;
  for (int64_t pair = 0; pair < width / 2; ++pair) {
    const float exponent = static_cast<float>(2 * pair) / static_cast<float>(width);
    // Through double, so that no C library's powf decides the last bit.
    const float period = f32(std::pow(double{f32(theta)}, double{exponent}));
    if (type == Type::llama3) {
      result.push_back(llama3_frequency(*this, 1 / period));
    } else if (type == Type::yarn) {
      result.push_back(yarn_frequency(*this, period, static_cast<double>(pair), static_cast<double>(width)));
    } else {
      result.push_back(1 / period / f32(factor));
    }
    if (!divisors.empty()) result.back() /= divisors[pair];
  }
  return result;
}

}  // namespace farspan
