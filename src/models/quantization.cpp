#include "models/quantization.h"

#include <algorithm>
#include <array>
#include <stdexcept>
#include <string_view>

#include "checkpoint/folder.h"
#include "core/error.h"
#include "models/decoder_config.h"
#include "platform/mapped_file.h"

namespace farspan {
namespace {

constexpr const char* kOtherMethod =
    "only fp8, awq, gptq, compressed-tensors and modelopt are supported, in quantization_config";

// Any other key might change what the tensors mean. The lists of modules do not, since each tensor says what
// it is.
constexpr std::string_view kFp8Keys =
    "quant_method fmt activation_scheme weight_block_size scale_fmt expert_dtype modules_to_not_convert "
    "modules_to_convert ignored_layers ignore exclude_modules packed_modules_mapping "
    "is_checkpoint_fp8_serialized dequantize";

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
  const Json method = options["quant_method"];
  if (method.string() != "fp8") method.refuse_because(kOtherMethod);
  // ModelOpt adds its settings when it turns the experts of an FP8 model into NVFP4.
  const bool has_nvfp4 = bool{options["moe_quant_algo"]};
  if (!has_nvfp4 && options["quant_algo"])
    options["quant_algo"].refuse_because("that format is not supported");
  refuse_other_options(options, "fp8", text("{} {}", kFp8Keys, has_nvfp4 ? kModeloptKeys : ""));
  if (options["fmt"]) choice_of(options["fmt"], {"e4m3"});
  if (options["activation_scheme"]) choice_of(options["activation_scheme"], {"dynamic"});
  if (options["scale_fmt"]) choice_of(options["scale_fmt"], {"ue8m0", "float"});
  const Json tile = options["weight_block_size"];
  const std::vector<Json> sides = tile.items();
  if (sides.size() != 2 || sides[0].number() != kE4m3Tile || sides[1].number() != kE4m3Tile) {
    tile.refuse_because("only scales for tiles of [128, 128] are supported");
  }
}

// An entry names a module, a module above it, or the end of its name.
PackedFormat fp8_exclusions(const Json& options) {
  PackedFormat format;
  for (const char* key : {"modules_to_not_convert", "ignored_layers"}) {
    if (!options[key].is_list()) continue;
    for (const Json& item : options[key].items()) {
      const std::string module = item.string();
      format.excluded.insert(format.excluded.end(), {module, module + ".*", "*." + module});
    }
  }
  return format;
}

// Older exports of ModelOpt describe themselves only in a file of their own.
PackedFormat read_modelopt_file(const Config& config) {
  const std::filesystem::path path = config.folder() / "hf_quant_config.json";
  if (config.folder().empty() || config.is_overridden("quantization_config") || !is_listed(path)) return {};
  const Json options = Json::read(path, Json::Blame::argument)["quantization"];
  PackedFormat format = read_modelopt(options);
  refuse_other_options(options, "modelopt", kModeloptKeys);
  return format;
}

StoredDTypes announced_dtypes(const Config& config, DType plain) {
  if (const Json other = config["quantization"]; !other.is_off())
    (other["quant_method"] ? other["quant_method"] : other).refuse_because(kOtherMethod);
  const Json experts = config.any_of({"expert_dtype", "quantization_config.expert_dtype"});
  const bool fp4 = experts && choice_of(experts, {"fp8", "fp4"}) == 1;
  // compressed-tensors once wrote the second key.
  const Json current = config["quantization_config"];
  const Json former = config["compression_config"];
  const Json options = current.is_off() ? former : current;
  if (options.is_off()) return {plain, plain, plain, read_modelopt_file(config)};
  if (std::optional<PackedFormat> packed = read_packed_format(options)) return {plain, plain, plain, *packed};
  check_fp8(options);
  return {plain, DType::e4m3, fp4 ? DType::e2m1x2 : DType::e4m3,
          options["moe_quant_algo"] ? read_modelopt(options) : fp8_exclusions(options)};
}

std::vector<std::string> names_in_folder(const Config& config) {
  return config.folder().empty() ? std::vector<std::string>() : tensor_names(config.folder());
}

const std::string* find_quantized(const std::vector<std::string>& names) {
  const auto found =
      std::ranges::find_if(names, [&](const std::string& one) { return is_quantized(one, names); });
  return found != names.end() ? &*found : nullptr;
}

StoredDTypes checked_dtypes(const Config& config) {
  const Json dtype = config.any_of({"dtype", "torch_dtype"});
  const std::string name(dtype ? dtype.string() : "");
  const DType plain = name == "float32" ? DType::f32 : name == "float16" ? DType::f16 : DType::bf16;
  refuse_online_quantization(config["quantization_config"]);
  try {
    return announced_dtypes(config, plain);
  } catch (const std::invalid_argument& unsupported) {
    // Merging an adapter or converting to floats often leaves the old settings behind.
    const std::vector<std::string> names = names_in_folder(config);
    if (names.empty()) {
      refuse("{}; there are no weights to look at, so if they are plain floats, override it with null",
             unsupported.what());
    }
    if (const std::string* quantized = find_quantized(names))
      refuse("{}; tensor {} shows that the weights are quantised", unsupported.what(), *quantized);
    return {plain, plain, plain};
  }
}

}  // namespace

PackedFormat check_quantization(const Config& config) { return checked_dtypes(config).packed; }

StoredDTypes read_stored_dtypes(const Config& config) {
  StoredDTypes dtypes = checked_dtypes(config);
  if (dtypes.packed.schemes.empty()) return dtypes;
  const std::vector<std::string> names = names_in_folder(config);
  if (!names.empty() && find_quantized(names) == nullptr) dtypes.packed = {};
  return dtypes;
}

}  // namespace farspan
