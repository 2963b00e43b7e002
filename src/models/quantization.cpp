#include "models/quantization.h"

#include <algorithm>
#include <array>
#include <stdexcept>
#include <string_view>

#include "checkpoint/folder.h"
#include "core/error.h"
#include "models/decoder_config.h"

namespace farspan {
namespace {

// Any other key might change what the tensors mean. The lists of modules do not, since each tensor says what
// it is.
constexpr auto kQuantizationKeys = std::to_array<std::string_view>(
    {"quant_method", "fmt", "activation_scheme", "weight_block_size", "scale_fmt", "expert_dtype",
     "modules_to_not_convert", "modules_to_convert", "ignored_layers", "ignore", "exclude_modules",
     "packed_modules_mapping", "is_checkpoint_fp8_serialized", "dequantize"});

// The name of a tensor of codes or of scales has one of these in it, unless it is DeepSeek's NAME.scale.
constexpr auto kQuantizedNameParts =
    std::to_array<std::string_view>({".qweight", ".weight_packed", ".weight_scale", "_scale_inv", ".scales",
                                     "_scales", ".SCB", ".absmax", ".W_q", "pre_quant_scale"});

bool is_quantized(const std::string& name, const std::vector<std::string>& sorted_names) {
  if (name.ends_with(".scale"))
    return std::ranges::binary_search(sorted_names, name.substr(0, name.rfind('.')) + ".weight");
  return std::ranges::any_of(kQuantizedNameParts,
                             [&](std::string_view part) { return name.find(part) != std::string::npos; });
}

// These change what a model computes even from plain weights.
void refuse_online_quantization(const Json& options) {
  if (options.is_off()) return;
  if (!options["transform_config"].is_off())
    options["transform_config"].refuse_because("transforms of the activations are not supported");
  if (const Json mode = options["quantization_mode"]; mode && mode.string() == "online")
    mode.refuse_because("quantising the weights in each pass is not supported");
}

void check_fp8(const Json& options) {
  choice_of(options["quant_method"], {"fp8"});
  // These name the other format best.
  for (const char* key : {"moe_quant_algo", "quant_algo"}) {
    if (options[key]) options[key].refuse_because("that format is not supported");
  }
  for (const std::string& key : options.keys()) {
    if (!options[key].is_off() && std::ranges::count(kQuantizationKeys, key) == 0)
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

StoredDTypes announced_dtypes(const Config& config, DType plain) {
  for (const char* key : {"quantization", "compression_config"}) {
    if (config[key].is_off()) continue;
    const Json method = config[key]["quant_method"];
    (method ? method : config[key])
        .refuse_because("of quantised checkpoints only those in fp8 are supported");
  }
  const Json experts = config.any_of({"expert_dtype", "quantization_config.expert_dtype"});
  const bool fp4 = experts && choice_of(experts, {"fp8", "fp4"}) == 1;
  if (config["quantization_config"].is_off()) return {plain, plain, plain};
  check_fp8(config["quantization_config"]);
  return {plain, DType::e4m3, fp4 ? DType::e2m1x2 : DType::e4m3};
}

}  // namespace

StoredDTypes read_stored_dtypes(const Config& config) {
  const Json dtype = config.any_of({"dtype", "torch_dtype"});
  const std::string name(dtype ? dtype.string() : "");
  const DType plain = name == "float32" ? DType::f32 : name == "float16" ? DType::f16 : DType::bf16;
  refuse_online_quantization(config["quantization_config"]);
  try {
    return announced_dtypes(config, plain);
  } catch (const std::invalid_argument& unsupported) {
    // Merging an adapter or converting to floats often leaves the old settings behind.
    const std::vector<std::string> names =
        config.folder().empty() ? std::vector<std::string>() : tensor_names(config.folder());
    if (names.empty()) {
      refuse("{}; there are no weights to look at, so if they are plain floats, override it with null",
             unsupported.what());
    }
    const auto quantized =
        std::ranges::find_if(names, [&](const std::string& one) { return is_quantized(one, names); });
    if (quantized != names.end())
      refuse("{}; tensor {} shows that the weights are quantised", unsupported.what(), *quantized);
    return {plain, plain, plain};
  }
}

}  // namespace farspan
