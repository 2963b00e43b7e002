#include "models/quantization.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "models/decoder_config.h"

namespace farspan {
namespace {

// Any other key might change what the tensors mean. The lists of modules do not, since each tensor says what
// it is.
constexpr auto kQuantizationKeys = std::to_array<std::string_view>(
    {"quant_method", "fmt", "activation_scheme", "weight_block_size", "scale_fmt", "expert_dtype",
     "modules_to_not_convert", "modules_to_convert", "ignored_layers", "dequantize"});

void check_fp8(const Json& options) {
  choice_of(options["quant_method"], {"fp8"});
  // These name the other format best.
  for (const char* key : {"moe_quant_algo", "quant_algo"}) {
    if (options[key]) options[key].refuse_because("that format is not supported");
  }
  for (const std::string& key : options.keys()) {
    if (options[key] && std::ranges::count(kQuantizationKeys, key) == 0)
      options[key].refuse_because("that option is not supported");
  }
  if (options["fmt"]) choice_of(options["fmt"], {"e4m3"});
  if (options["activation_scheme"]) choice_of(options["activation_scheme"], {"dynamic"});
  if (options["scale_fmt"]) choice_of(options["scale_fmt"], {"ue8m0", "float"});
  const Json tile = options["weight_block_size"];
  const std::vector<Json> sides = tile.items();
  if (sides.size() != 2 || sides[0].number() != kE4m3Tile || sides[1].number() != kE4m3Tile) {
    tile.refuse_because("only scales for tiles of [128, 128] are supported");
  }
}

}  // namespace

WeightFormats read_weight_formats(const Config& config) {
  for (const char* key : {"quantization", "compression_config"}) {
    if (!config[key]) continue;
    const Json method = config[key]["quant_method"];
    (method ? method : config[key])
        .refuse_because("of quantised checkpoints only those in fp8 are supported");
  }
  const Json dtype = config.any_of({"dtype", "torch_dtype"});
  const std::string name(dtype ? dtype.string() : "");
  const DType plain = name == "float32" ? DType::f32 : name == "float16" ? DType::f16 : DType::bf16;
  const Json experts = config.any_of({"expert_dtype", "quantization_config.expert_dtype"});
  const bool fp4 = experts && choice_of(experts, {"fp8", "fp4"}) == 1;
  if (!config["quantization_config"]) return {plain, plain, plain};
  check_fp8(config["quantization_config"]);
  return {plain, DType::e4m3, fp4 ? DType::e2m1x2 : DType::e4m3};
}

}  // namespace farspan
