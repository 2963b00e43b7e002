#pragma once

// What a config says of 4-bit weights in safetensors: AWQ, GPTQ, compressed-tensors and ModelOpt.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/json.h"
#include "formats/planes.h"

namespace farspan {

// How some of a checkpoint's matrices are quantised.
struct PackedScheme {
  enum class Codes : uint8_t { int4, nvfp4, mxfp4, fp8 };

  int64_t group_of(int64_t inputs) const { return group > 0 ? group : inputs; }

  Codes codes = Codes::int4;
  int64_t group = 0;  // the inputs that share a scale; 0 for all
  bool symmetric = true;
  bool reordered = false;  // a tensor gives each input's group
};

struct PackedFormat {
  // Whether the config announces that a module is packed, unless it is excluded. It serves only to plan.
  bool covers(const std::string& module) const;

  std::optional<Int4Layout> layout{};   // unset for a method that has no integers
  std::vector<PackedScheme> schemes{};  // empty if nothing is packed
  bool zeros_lack_one = false;          // GPTQ's first format
  bool only_experts = false;
  bool head = false;
  std::vector<std::string> excluded{};  // shell patterns of modules
};

// Reads a quantization_config, or returns nothing if its quant_method is none of these. Refuses any option
// that is not implemented.
std::optional<PackedFormat> read_packed_format(const Json& options);
// Reads ModelOpt's settings, which may also be a part of another method's or of hf_quant_config.json.
PackedFormat read_modelopt(const Json& options);

// Refuses a key that is turned on, and is not among the words of `known`.
void refuse_other_options(const Json& options, std::string_view method, std::string_view known);

// The keys that ModelOpt writes.
inline constexpr std::string_view kModeloptKeys =
    "quant_method quant_algo moe_quant_algo group_size config_groups quantized_layers producer ignore "
    "exclude_modules kv_cache_quant_algo kv_cache_scheme kv_cache_quantized_layers kv_cache_schema_version "
    "kv_cache_deployment_supported";

}  // namespace farspan
