#include "models/packed_format.h"

#include <algorithm>
#include <cctype>

#include "checkpoint/config.h"
#include "core/error.h"
#include "models/decoder_config.h"

namespace farspan {
namespace {

using Codes = PackedScheme::Codes;

// AWQ's and GPTQ's keys. The first two lines are read. The others tell how the codes were searched for, or
// which kernels another engine is to use.
constexpr std::string_view kAwqAndGptqKeys =
    "quant_method bits group_size sym zero_point desc_act static_groups version format checkpoint_format "
    "backend pack_dtype dynamic lm_head modules_to_not_convert "
    "method meta provider dataset tokenizer batch_size model_seqlen pad_token_id damp_percent mse "
    "damp_auto_increment true_sequential act_group_aware hyb_act pack_impl model_name_or_path "
    "model_file_base_name block_name_to_quantize module_name_preceding_first_block cache_block_outputs "
    "modules_in_block_to_quantize max_input_length use_exllama disable_exllama exllama_config use_cuda_fp16 "
    "do_fuse fuse_max_seq_len modules_to_fuse autoround_version data_type iters lr minmax_lr seqlen nsamples "
    "amp scale_dtype enable_minmax_tuning enable_quanted_input enable_norm_bias_tuning train_bs "
    "gradient_accumulate_steps low_gpu_mem_usage to_quant_block_names";

std::string lower_case(std::string word) {
  for (char& letter : word) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return word;
}

void expect_four_bits(const Json& bits, std::string_view method) {
  if (!bits.is_number() || bits.number() != 4)
    bits.refuse_because(text("only {} of 4 bits is supported", method));
}

int64_t read_group(const Json& size) {
  const int64_t group = size.integer(-1, Config::kMaxSize);
  if (group != -1 && (group == 0 || group % 16 != 0))
    size.refuse_because("only multiples of 16, and -1 for a whole row, are supported");
  return std::max<int64_t>(group, 0);
}

// The shell pattern of a regular expression that is matched from a name's start. One that has more than
// dots, stars and anchors matches no module.
std::string pattern_of(std::string_view regex) {
  std::string pattern;
  for (size_t i = regex.starts_with('^') ? 1 : 0; i < regex.size(); ++i) {
    if (regex.substr(i) == "$") return pattern;
    if (regex.substr(i).starts_with(".*")) {
      pattern += regex[++i];
    } else {
      pattern += regex[i] == '\\' && i + 1 < regex.size() ? regex[++i] : regex[i] == '.' ? '?' : regex[i];
    }
  }
  return pattern + "*";
}

PackedFormat read_awq_or_gptq(const Json& options, const std::string& method) {
  const bool is_awq = method == "awq";
  expect_four_bits(options["bits"], method);
  refuse_other_options(options, method, kAwqAndGptqKeys);
  PackedFormat format{.layout = is_awq ? Int4Layout::awq : Int4Layout::gptq,
                      .zeros_lack_one = !is_awq,
                      .head = options["lm_head"].boolean_or(false)};
  for (const char* key : {"version", "format", "checkpoint_format"}) {
    if (!options[key]) continue;
    const std::string layout = lower_case(options[key].string());
    if (is_awq ? layout != "gemm" : layout != "gptq" && layout != "gptq_v2") {
      options[key].refuse_because(is_awq ? "of awq only the layout gemm is supported"
                                         : "only the layouts gptq and gptq_v2 are supported");
    }
    if (!is_awq) format.zeros_lack_one = layout == "gptq";
  }
  if (options["backend"] && options["backend"].string() == "llm-awq")
    options["backend"].refuse_because("of awq only the layout gemm is supported");
  if (options["pack_dtype"]) choice_of(options["pack_dtype"], {"int32"});
  for (const Json& part : options["modules_to_not_convert"].items())
    format.excluded.push_back(text("*{}*", part.string()));

  const auto changed = [](PackedScheme scheme, const Json& by) {
    if (by["group_size"]) scheme.group = read_group(by["group_size"]);
    scheme.symmetric = by["sym"].boolean_or(scheme.symmetric);
    scheme.reordered = by["desc_act"].boolean_or(scheme.reordered) && by["static_groups"].is_off();
    return scheme;
  };
  format.schemes.push_back(changed({.group = 128, .symmetric = !is_awq}, options));
  // GPTQModel's settings for the modules that match a regular expression.
  for (const std::string& modules : options["dynamic"].keys()) {
    const Json own = options["dynamic"][modules];
    if (modules.starts_with("-:")) {
      format.excluded.push_back(pattern_of(modules.substr(2)));
      continue;
    }
    if (own["bits"]) expect_four_bits(own["bits"], method);
    refuse_other_options(own, method, "bits group_size sym desc_act static_groups mse damp_percent");
    format.schemes.push_back(changed(format.schemes[0], own));
  }
  return format;
}

PackedScheme read_compressed_scheme(const Json& weights) {
  refuse_other_options(weights, "compressed-tensors",
                       "num_bits type symmetric group_size strategy block_structure actorder scale_dtype "
                       "zp_dtype observer observer_kwargs");
  const Json group = weights["group_size"];
  const Json strategy = weights["strategy"];
  const bool symmetric = weights["symmetric"].boolean_or(true);
  const Json order = weights["actorder"];
  const bool reordered = !order.is_off() && order.dump() != R"("weight")" && order.dump() != R"("static")";
  if (!weights["type"] || choice_of(weights["type"], {"int", "float"}) == 0) {
    expect_four_bits(weights["num_bits"], "an int");
    const bool by_channel = strategy && choice_of(strategy, {"group", "channel"}) == 1;
    return {Codes::int4, by_channel ? 0 : read_group(group), symmetric, reordered};
  }
  if (!symmetric) weights["symmetric"].refuse_because("floats with zero points are not supported");
  if (reordered) order.refuse_because("floats in reordered groups are not supported");
  if (weights["num_bits"].is_number() && weights["num_bits"].number() == 8) {
    choice_of(strategy, {"block"});
    if (weights["block_structure"].dump() != "[128,128]")
      weights["block_structure"].refuse_because("only scales for tiles of [128, 128] are supported");
    return {Codes::fp8};
  }
  expect_four_bits(weights["num_bits"], "a float of 8 or");
  const bool is_mx = choice_of(strategy, {"tensor_group", "group"}) == 1;
  expect_setting(group, is_mx ? 32 : 16);
  return {is_mx ? Codes::mxfp4 : Codes::nvfp4};
}

PackedFormat read_compressed_tensors(const Json& options) {
  refuse_other_options(options, "compressed-tensors",
                       "quant_method version format config_groups ignore quantization_status "
                       "global_compression_ratio kv_cache_scheme sparsity_config");
  // In the format `dense`, the weights that were pruned are stored as zeros.
  if (const Json sparsity = options["sparsity_config"]; !sparsity.is_off())
    choice_of(sparsity["format"], {"dense"});
  const auto check_format = [](const Json& name) {
    choice_of(name, {"pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized", "float-quantized",
                     "mixed-precision"});
  };
  check_format(options["format"]);

  PackedFormat format{.layout = Int4Layout::compressed_tensors, .head = true};
  for (const std::string& name : options["config_groups"].keys()) {
    const Json group = options["config_groups"][name];
    if (!group["weights"]) continue;
    refuse_other_options(group, "compressed-tensors",
                         "targets weights format input_activations output_activations");
    if (group["format"]) check_format(group["format"]);
    format.schemes.push_back(read_compressed_scheme(group["weights"]));
  }
  if (format.schemes.empty()) options["config_groups"].refuse_because("it must say how weights are stored");
  for (const Json& item : options["ignore"].items()) {
    const std::string name = item.string();
    format.excluded.push_back(name.starts_with("re:") ? pattern_of(name.substr(3)) : name);
  }
  return format;
}

}  // namespace

bool PackedFormat::covers(const std::string& module) const {
  if (schemes.empty()) return false;
  if (module.find(".experts.") != std::string::npos) return true;
  return !only_experts && (module != "lm_head" || head);
}

void refuse_other_options(const Json& options, std::string_view method, std::string_view known) {
  const std::string words = text(" {} ", known);
  for (const std::string& key : options.keys()) {
    if (!options[key].is_off() && words.find(text(" {} ", key)) == std::string::npos)
      options[key].refuse_because(text("that option of {} is not supported", method));
  }
}

PackedFormat read_modelopt(const Json& options) {
  const auto check_nvfp4 = [](const Json& algorithm, const Json& settings) {
    choice_of(algorithm, {"NVFP4", "W4A16_NVFP4"});
    expect_setting(settings["group_size"], 16);
  };
  PackedFormat format{
      .schemes = {{Codes::nvfp4}}, .only_experts = bool{options["moe_quant_algo"]}, .head = true};
  const Json algorithm = options[format.only_experts ? "moe_quant_algo" : "quant_algo"];
  if (algorithm.string() != "MIXED_PRECISION") check_nvfp4(algorithm, options);
  const Json layers = options["quantized_layers"];
  const std::vector<std::string> modules = layers.keys();
  for (const std::string& module : modules) {
    check_nvfp4(layers[module]["quant_algo"], layers[module]);
    refuse_other_options(layers[module], "modelopt", "quant_algo group_size");
  }
  const auto is_expert = [](const std::string& name) { return name.find(".experts") != std::string::npos; };
  if (!modules.empty() && std::ranges::all_of(modules, is_expert)) format.only_experts = true;
  for (const char* key : {"ignore", "exclude_modules"}) {
    for (const Json& pattern : options[key].items()) format.excluded.push_back(pattern.string());
  }
  return format;
}

std::optional<PackedFormat> read_packed_format(const Json& options) {
  const std::string method = options["quant_method"] ? lower_case(options["quant_method"].string()) : "";
  if (method == "awq" || method == "gptq") return read_awq_or_gptq(options, method);
  if (method == "compressed-tensors") return read_compressed_tensors(options);
  // ModelOpt has not always named itself, or did so under quant_library.
  if (!method.starts_with("modelopt") && !(method.empty() && options["quant_algo"])) return std::nullopt;
  PackedFormat format = read_modelopt(options);
  refuse_other_options(options, "modelopt", text("{} quant_library", kModeloptKeys));
  return format;
}

}  // namespace farspan
