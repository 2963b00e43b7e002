#include "models/packed_weights.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <span>
#include <utility>

#include "core/dtype.h"
#include "core/error.h"
#include "formats/numbers.h"

namespace farspan {
namespace {

constexpr std::string_view kWeightSuffix = "weight";

// The tensors of one linear layer.
class PackedModule {
 public:
  PackedModule(const Checkpoint& checkpoint, const std::string& weight)
      : checkpoint_(checkpoint), stem_(weight.substr(0, weight.size() - kWeightSuffix.size())) {}

  std::string name(const char* part) const { return stem_ + part; }
  bool has(const char* part) const { return checkpoint_.contains(name(part)); }
  Tensor any(const char* part) const { return checkpoint_.tensor(name(part)); }

  // The tensor of codes, or null.
  const char* codes_part() const {
    return has("qweight")          ? "qweight"
           : has("weight_packed")  ? "weight_packed"
           : has("weight_scale_2") ? "weight"
                                   : nullptr;
  }

  // Without a dtype, it takes any float format.
  Tensor take(const char* part, const Shape& shape, std::optional<DType> dtype = {}) const {
    const Tensor tensor = any(part);
    require(dtype ? tensor.dtype == *dtype : is_float(tensor.dtype), "tensor {} has dtype {}; it must be {}",
            name(part), name_of(tensor.dtype), dtype ? name_of(*dtype) : "bfloat16, float16 or float32");
    require(tensor.shape == shape, "tensor {} has shape {}, but the config implies {}", name(part),
            tensor.shape.str(), shape.str());
    return tensor;
  }

  float global_scale(const char* part) const {
    const Tensor tensor = take(part, any(part).rank() == 0 ? Shape{} : Shape{1});
    float value = 0;
    widen(tensor.data, tensor.dtype, 1, &value);
    require(std::isnormal(value), "tensor {} is {}; it must be finite and not zero", name(part), value);
    return value;
  }

  // Reads each input's group, and returns its place among the inputs sorted by group, or nothing if they are.
  std::vector<int32_t> column_order(const char* part, int64_t inputs, int64_t group) const {
    const Tensor stored = take(part, {inputs}, DType::i32);
    std::vector<int32_t> order(inputs);
    std::memcpy(order.data(), stored.data, stored.bytes());
    checkpoint_.release(stored);
    std::vector<int64_t> counts(ceil_div(inputs, group));
    for (int64_t i = 0; i < inputs; ++i) {
      const int64_t own = order[i];
      if (own < 0 || own >= std::ssize(counts)) {
        refuse("tensor {}: each value must be from 0 to {}, but that at index {} is {}", name(part),
               counts.size() - 1, i, own);
      }
      const int64_t size = std::min(group, inputs - own * group);
      if (counts[own] == size)
        refuse("tensor {} puts more than {} inputs in group {}", name(part), size, own);
      order[i] = static_cast<int32_t>(own * group + counts[own]++);
    }
    return std::ranges::is_sorted(order) ? std::vector<int32_t>() : std::move(order);
  }

 private:
  const Checkpoint& checkpoint_;
  std::string stem_;  // the module's name, with the trailing dot
};

// Of the config's schemes, returns the one that the tensors fit best.
PackedScheme int4_scheme(const PackedModule& module, const PackedFormat& format, int64_t inputs) {
  const bool is_compressed = format.layout == Int4Layout::compressed_tensors;
  const auto is_int4 = [](const PackedScheme& scheme) { return scheme.codes == PackedScheme::Codes::int4; };
  const auto misfit = [&](const PackedScheme& scheme) {
    if (!is_int4(scheme)) return 8;
    const Shape scales = module.any(is_compressed ? "weight_scale" : "scales").shape;
    return 4 * int{scales[is_compressed ? 1 : 0] != ceil_div(inputs, scheme.group_of(inputs))} +
           2 * int{is_compressed && scheme.symmetric == module.has("weight_zero_point")} +
           int{scheme.reordered};
  };
  require(std::ranges::any_of(format.schemes, is_int4) && is_compressed == module.has("weight_packed"),
          "tensor {} holds packed integers, but config.json has no quantization_config that describes them",
          module.name(module.codes_part()));
  return std::ranges::min(format.schemes, {}, misfit);
}

// GPTQ's first format stores each zero point less one, and a file's label may be wrong. But a symmetric
// matrix shows which it is, since all its zero points are 8.
int gptq_zero_offset(const Tensor& zeros, const PackedFormat& format, const PackedScheme& scheme) {
  const std::span first_group(zeros.address(), zeros.shape[1] * sizeof(int32_t));
  const auto are_all = [&](int pair) {
    return std::ranges::all_of(first_group, [&](std::byte own) { return static_cast<int>(own) == pair; });
  };
  if (scheme.symmetric && are_all(0x77)) return 1;
  if (scheme.symmetric && are_all(0x88)) return 0;
  return format.zeros_lack_one ? 1 : 0;
}

Weight read_int4(const PackedModule& module, const PackedFormat& format, int64_t outputs, int64_t inputs) {
  const PackedScheme scheme = int4_scheme(module, format, inputs);
  Int4Planes planes{*format.layout, outputs, inputs, scheme.group_of(inputs)};
  const int64_t groups = ceil_div(inputs, planes.group);
  const int64_t output_words = ceil_div(outputs, 8);
  const int64_t input_words = ceil_div(inputs, 8);
  const char* groups_part = "g_idx";
  if (planes.layout == Int4Layout::compressed_tensors) {
    planes.codes = module.take("weight_packed", {outputs, input_words}, DType::i32);
    planes.scales = module.take("weight_scale", {outputs, groups});
    if (!scheme.symmetric)
      planes.zeros = module.take("weight_zero_point", {output_words, groups}, DType::i32);
    groups_part = "weight_g_idx";
  } else {
    const bool is_awq = planes.layout == Int4Layout::awq;
    planes.codes = module.take("qweight", is_awq ? Shape{inputs, output_words} : Shape{input_words, outputs},
                               DType::i32);
    planes.scales = module.take("scales", {groups, outputs});
    planes.zeros = module.take("qzeros", {groups, output_words}, DType::i32);
    if (!is_awq) planes.zero_offset = gptq_zero_offset(planes.zeros, format, scheme);
  }
  if (module.has(groups_part) || (scheme.reordered && groups > 1))
    planes.column_order = module.column_order(groups_part, inputs, planes.group);
  return int4_weight(std::move(planes));
}

Weight read_fp4(const PackedModule& module, int64_t outputs, int64_t inputs) {
  const char* codes_part = module.codes_part();
  const bool is_modelopt = codes_part == kWeightSuffix;
  const bool is_mx = !is_modelopt && module.any("weight_scale").dtype != DType::e4m3;
  const int64_t group = is_mx ? 32 : 16;
  require(inputs % group == 0, "tensor {} holds FP4 in groups of {}, but the config implies {} inputs",
          module.name(codes_part), group, inputs);
  Tensor codes = module.take(codes_part, {outputs, inputs / 2}, DType::u8);
  if (is_mx) {
    // This is the layout of DeepSeek's FP4, whose kernels read it in place.
    const bool is_named = module.any("weight_scale").dtype == DType::e8m0;
    Tensor scales =
        module.take("weight_scale", {outputs, inputs / group}, is_named ? DType::e8m0 : DType::u8);
    codes.dtype = DType::e2m1x2;
    scales.dtype = DType::e8m0;
    return {codes, scales};
  }
  const Tensor scales = module.take("weight_scale", {outputs, inputs / group}, DType::e4m3);
  return nvfp4_weight(
      codes, scales,
      is_modelopt ? module.global_scale("weight_scale_2") : 1 / module.global_scale("weight_global_scale"));
}

}  // namespace

bool is_packed(const Checkpoint& checkpoint, const std::string& name) {
  return name.ends_with(".weight") && PackedModule(checkpoint, name).codes_part() != nullptr;
}

Shape packed_shape(const Checkpoint& checkpoint, const PackedFormat& format, const std::string& name) {
  const PackedModule module(checkpoint, name);
  const Tensor codes = module.any(module.codes_part());
  if (codes.rank() != 2) return codes.shape;
  if (!module.has("qweight")) return {codes.shape[0], codes.shape[1] * 2 * size_of(codes.dtype)};
  return format.layout == Int4Layout::awq ? Shape{8 * codes.shape[1], codes.shape[0]}
                                          : Shape{codes.shape[1], 8 * codes.shape[0]};
}

Weight packed_weight(const Checkpoint& checkpoint, const PackedFormat& format, const std::string& name,
                     const Shape& shape) {
  const PackedModule module(checkpoint, name);
  const char* codes_part = module.codes_part();
  require(codes_part == kWeightSuffix || !module.has("weight"),
          "there are both {} and {}, and nothing tells which holds the weights", name,
          module.name(codes_part));
  for (const char* part : {"pre_quant_scale", "svdquant_lora_a"})
    require(!module.has(part), "tensor {} changes what its layer computes, and is not supported",
            module.name(part));
  const bool is_fp4 = codes_part == kWeightSuffix ||
                      (module.has("weight_packed") && module.any("weight_packed").dtype == DType::u8);
  return is_fp4 ? read_fp4(module, shape[0], shape[1]) : read_int4(module, format, shape[0], shape[1]);
}

void check_packed_scales(const Checkpoint& checkpoint, const Weight& weight, const std::string& name) {
  if (weight.blocks != BlockType::nvfp4) return;
  const Tensor scales = checkpoint.tensor(name + "_scale");
  uint8_t largest = 0;
  for (const uint8_t code : std::span(scales.at<uint8_t>(), scales.bytes()))
    largest = std::max(largest, code);
  checkpoint.release(scales);
  require(largest < 0x7F, "tensor {}_scale holds a NaN or a negative scale", name);
}

}  // namespace farspan
