#include "models/weights.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>

#include "checkpoint/config.h"
#include "core/dtype.h"
#include "core/error.h"
#include "core/integers.h"
#include "formats/numbers.h"
#include "formats/used_blocks.h"
#include "models/packed_weights.h"
#include "ops/balance.h"

namespace farspan {
namespace {

// These limit a config-only model, whose size no file bounds.
constexpr int64_t kMaxTensors = 2'000'000;
constexpr int64_t kMaxBytes = int64_t{1} << 50;

std::string scales_name(const Checkpoint* checkpoint, const PackedFormat& packed, const std::string& weight) {
  if (packed.layout == Int4Layout::compressed_tensors) return weight + "_scale";
  const std::string of_deepseek = weight.substr(0, weight.rfind('.')) + ".scale";
  const bool as_deepseek = checkpoint != nullptr && weight.ends_with(".weight") &&
                           !checkpoint->contains(weight + "_scale_inv") &&
                           (checkpoint->contains(of_deepseek) || !weight.starts_with("model."));
  return as_deepseek ? of_deepseek : weight + "_scale_inv";
}

// Whether the config lists a module, in any of its spellings, among those that stay in floats. Routed experts
// are taken to be quantised, except that those of a draft head go by their parent.
bool is_excluded(const PackedFormat& packed, const Weights::Spellings& spellings, std::string module) {
  if (packed.excluded.empty()) return false;
  if (const size_t experts = module.find(".experts."); experts != std::string::npos) {
    if (!module.starts_with("mtp.")) return false;
    module.resize(experts + std::strlen(".experts"));
  }
  const auto is_named = [&](const std::string& name) {
    const auto matches = [&](const std::string& pattern) {
      return fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
    };
    return std::ranges::any_of(packed.excluded, matches);
  };
  return spellings ? std::ranges::any_of(spellings(module), is_named) : is_named(module);
}

// So many sums run side by side, so that the compiler may put them in one vector without reordering any.
constexpr int64_t kSums = 16;

// `row` is scratch, padded with zeros to a multiple of kSums.
float output_size(const Linear& layer, int64_t output, std::span<const float> input_sizes, Vector& row) {
  const int64_t inputs = layer.weight.inputs();
  layer.weight.read(output, 0, inputs, row.data());
  for (int64_t i = 0; i < inputs; ++i) row[i] *= input_sizes[i];
  std::array<float, kSums> sums{};
  for (int64_t first = 0; first < inputs; first += kSums) {
    for (int64_t i = 0; i < kSums; ++i) sums[i] += row[first + i] * row[first + i];
  }
  const float bias = layer.bias.empty() ? 0 : layer.bias[output];
  return std::sqrt(std::accumulate(sums.begin(), sums.end(), bias * bias));
}

// Decoding whole rows would take a large part of the time to the first token. This returns the layer's first
// slice as it is stored, in `memory`, and sizes for its inputs that make up for the other slices.
std::pair<Linear, Vector> first_slice(const Linear& layer, std::span<const float> input_sizes,
                                      std::vector<std::byte>& memory) {
  Weight stored = layer.weight;
  stored.column_order = {};
  stored = stored.columns(0, std::min(kSliceColumns, stored.inputs()));
  memory.resize(stored.bytes());
  stored.gather({0, stored.outputs()}, memory.data());
  Weight slice = Weight(*stored.blocks, memory.data(), stored.outputs(), stored.block_columns())
                     .columns(stored.first_column, stored.first_column + stored.inputs());
  slice.factor = stored.factor;

  const Tensor& order = layer.weight.column_order;
  const float share = static_cast<float>(slice.inputs()) / static_cast<float>(layer.weight.inputs());
  Vector sizes(slice.inputs());
  for (int64_t input = 0; input < layer.weight.inputs(); ++input) {
    const int64_t column = order ? order.at<int32_t>()[input] : input;
    if (column < slice.inputs()) sizes[column] = input_sizes[input] / std::sqrt(share);
  }
  return {{slice, layer.bias}, sizes};
}

void add_output_sizes(const Linear& layer, std::span<const float> input_sizes, Vector& sizes) {
  Vector row(round_up(layer.weight.inputs(), kSums));
  for (int64_t output = 0; output < layer.weight.outputs(); ++output)
    sizes.push_back(output_size(layer, output, input_sizes, row));
}

}  // namespace

// A GPU pads a matrix to 16 rows, and to 64 columns of floats or 256 of blocks. Each row has two more floats.
// FP8 becomes blocks with a float scale, and FP4 becomes MXFP4.
void DeviceBytes::add(const Weight& weight, const MatrixOptions& options) {
  const int64_t rows = round_up(options.transposed ? weight.inputs() : weight.outputs(), 16);
  const int64_t columns = options.transposed ? weight.outputs() : weight.inputs();
  const int64_t floats = round_up(columns, 64);
  int64_t row_bytes = floats * (options.exact ? 4 : 2);
  if (weight.is_quantised() && !options.exact && !options.transposed) {
    const int64_t padded = round_up(weight.first_column + columns, kSliceColumns);
    const bool is_fp8 = !weight.blocks && weight.codes.dtype == DType::e4m3;
    row_bytes = is_fp8 ? padded / kE4m3Tile * (kE4m3Tile + 4)
                       : block_bytes(weight.blocks.value_or(BlockType::mxfp4), padded);
  }
  rounded += rows * (row_bytes + 8);
  exact += rows * (4 * floats + 8);
}

Weights& Weights::beyond() {
  if (!beyond_) beyond_ = std::make_unique<Weights>(StoredDTypes{});
  return *beyond_;
}

bool Weights::contains(const std::string& name) const {
  return !is_config_only() && is_stored(stored_name(name));
}

Shape Weights::shape(const std::string& name) const {
  const std::string stored = stored_name(name);
  return is_packed(*checkpoint_, stored) ? packed_shape(*checkpoint_, dtypes_.packed, stored)
                                         : checkpoint_->tensor(stored).shape;
}

bool Weights::is_stored(const std::string& stored) const {
  return checkpoint_->contains(stored) || is_packed(*checkpoint_, stored);
}

std::string Weights::stored_name(const std::string& name) const {
  if (!spellings_ || is_config_only()) return name;
  const std::vector<std::string> names = spellings_(name);
  const auto found = std::ranges::find_if(names, [&](const std::string& one) { return is_stored(one); });
  return found != names.end() ? *found : names.front();
}

Tensor Weights::take(const std::string& stored, const Shape& shape, DType announced) {
  // A config-only tensor is never read, but slicing it takes an address.
  const Tensor tensor =
      is_config_only() ? Tensor::dense(this, announced, shape) : checkpoint_->tensor(stored);
  if (tensor.shape != shape) {
    refuse("tensor {} has shape {}, but the config implies {}{}", stored, tensor.shape.str(), shape.str(),
           tensor.dtype == DType::e2m1x2 ? " for I8, which is read as pairs of FP4 values" : "");
  }
  if (is_config_only()) {
    require(std::max(shape[0], shape[-1]) <= Config::kMaxSize,
            "the config implies a tensor {} of shape {}, over the limit of {} along an axis", stored,
            shape.str(), Config::kMaxSize);
    require(++tensors_ <= kMaxTensors && sizes_.stored_bytes <= kMaxBytes,
            "the config implies more than {} tensors or {} bytes of weights", kMaxTensors, kMaxBytes);
  }
  sizes_.stored_bytes += tensor.bytes();
  return tensor;
}

Tensor Weights::mapped(const std::string& name, const Shape& shape) {
  const std::string stored = stored_name(name);
  if (const DType dtype = is_config_only() ? dtypes_.plain : checkpoint_->tensor(stored).dtype;
      !is_float(dtype)) {
    refuse("tensor {} has dtype {}; it must be bfloat16, float16 or float32", stored, name_of(dtype));
  }
  return take(stored, shape, dtypes_.plain);
}

Table Weights::table(const std::string& name, const Shape& shape) {
  Table table{weight(name, shape, dtypes_.plain)};
  // A table stays as it is stored, whatever the format of the matrices.
  DeviceBytes own;
  own.add(table.stored, {.exact = table.stored.codes.dtype == DType::f32});
  sizes_.on_device.rounded += own.rounded;
  sizes_.on_device.exact += own.rounded;
  if (backend_ == nullptr || backend_->device() == nullptr) return table;
  if (table.stored.blocks && !table.stored.column_order) {
    // Taking no rows uploads the table, before the KV cache is given the memory that is left.
    backend_->take_rows(table.stored, {}, Tensor::dense(nullptr, DType::f32, {0, shape[1]}));
    return table;
  }
  if (!table.stored.is_plain()) {
    const DType dtype = formats_.floats == WeightFormat::float32 ? DType::f32 : DType::f16;
    table.memory.resize(shape.elements() * size_of(dtype));
    table.readable = Tensor::dense(table.memory.data(), dtype, shape);
    Vector values(shape[1]);
    for (int64_t row = 0; row < shape[0]; ++row) {
      table.stored.read(row, 0, shape[1], values.data());
      narrow(values.data(), shape[1], dtype, table.readable.codes.address(row));
    }
  }
  backend_->device()->constant(table.readable.codes);
  return table;
}

Vector Weights::vector(const std::string& name, const Shape& shape) {
  const Tensor tensor = mapped(name, shape);
  Vector values(shape.elements(), 1);
  if (is_config_only()) return values;
  widen(tensor.data, tensor.dtype, shape.elements(), values.data());
  checkpoint_->release(tensor);
  return values;
}

std::vector<int32_t> Weights::indices(const std::string& name, const Shape& shape, int64_t count) {
  const std::string stored = stored_name(name);
  const Tensor tensor = take(stored, shape, DType::i64);
  require(tensor.dtype == DType::i64 || tensor.dtype == DType::i32,
          "tensor {} has dtype {}; it must be int64 or int32", stored, name_of(tensor.dtype));
  std::vector<int32_t> values(is_config_only() ? 0 : shape.elements());
  for (size_t i = 0; i < values.size(); ++i) {
    uint64_t value = 0;
    std::memcpy(&value, tensor.address() + i * size_of(tensor.dtype), size_of(tensor.dtype));
    require(value < static_cast<uint64_t>(count),
            "tensor {}: each value must be from 0 to {}, but that at index {} is not", stored, count - 1, i);
    values[i] = static_cast<int32_t>(value);
  }
  return values;
}

// If `shape` has three axes, so have the result's codes and scales.
Weight Weights::weight(const std::string& name, const Shape& shape, DType announced) {
  const std::string stored = stored_name(name);
  if (const std::optional<Weight> whole = is_config_only() ? std::nullopt : checkpoint_->matrix(stored)) {
    const Shape found{whole->outputs(), whole->inputs()};
    require(found == shape, "tensor {} has shape {}, but the config implies {}", stored, found.str(),
            shape.str());
    sizes_.stored_bytes += whole->bytes();
    return *whole;
  }
  if (!is_config_only() && is_packed(*checkpoint_, stored)) {
    Weight packed = packed_weight(*checkpoint_, dtypes_.packed, stored, shape);
    if (backend_ != nullptr) check_packed_scales(*checkpoint_, packed, stored);
    sizes_.stored_bytes += packed.bytes();
    return packed;
  }
  const DType dtype = is_config_only() ? announced : checkpoint_->tensor(stored).dtype;
  const std::string scales_stored = scales_name(checkpoint_, dtypes_.packed, stored);
  if (!coded_format(dtype)) {
    const Tensor floats = mapped(name, shape);
    // Nothing tells codes that were cast to floats from values whose scales were left behind.
    require(
        is_config_only() || !checkpoint_->contains(scales_stored),
        "tensor {} has dtype {}, but there are scales for it, {}; only FP8 and FP4 weights may have those",
        stored, name_of(dtype), scales_stored);
    return floats;
  }

  require(shape[-1] % values_per_element(dtype) == 0,
          "tensor {} holds pairs of FP4 values, but the config implies {}", stored, shape.str());
  Shape of_codes = shape;
  of_codes[-1] /= values_per_element(dtype);
  const Tensor codes = take(stored, of_codes, dtype);

  Shape of_scales = shape;
  for (const int axis : {-2, -1}) of_scales[axis] = Weight::scales_shape(dtype, shape[-2], shape[-1])[axis];
  Tensor scales = take(scales_stored, of_scales,
                       dtype == DType::e2m1x2 || dtypes_.experts == DType::e2m1x2 ? DType::e8m0 : DType::f32);
  if (scales.dtype == DType::u8) scales.dtype = DType::e8m0;
  require(scales.dtype == DType::e8m0 || (dtype == DType::e4m3 && is_float(scales.dtype)),
          "tensor {} has dtype {}; scales must be F8_E8M0, or for FP8 weights a float format", scales_stored,
          name_of(scales.dtype));
  return {codes, scales};
}

// Where a config has several schemes, config-only weights take the first for all.
Weight Weights::announced_weight(const std::string& module, const Shape& shape, DType unless_packed) {
  using Codes = PackedScheme::Codes;
  const std::string name = module + ".weight";
  if (!is_config_only()) return weight(name, shape, unless_packed);
  // Where FP8 goes with a packed format, the list is about the latter.
  if (is_excluded(dtypes_.packed, spellings_, module))
    return weight(name, shape, dtypes_.packed.schemes.empty() ? dtypes_.plain : unless_packed);
  if (!dtypes_.packed.covers(module)) return weight(name, shape, unless_packed);
  const PackedScheme& scheme = dtypes_.packed.schemes[0];
  if (scheme.codes == Codes::fp8) return weight(name, shape, DType::e4m3);
  if (scheme.codes == Codes::mxfp4) return weight(name, shape, DType::e2m1x2);
  const DType scales = dtypes_.packed.layout == Int4Layout::compressed_tensors ? dtypes_.plain : DType::f16;
  const BlockType type = scheme.codes == Codes::nvfp4
                             ? BlockType::nvfp4
                             : int4_block_type(shape[1], scheme.group_of(shape[1]), scales);
  const int64_t padded = round_up(shape[1], block_info(type).columns);
  const Tensor bytes = take(name, {shape[0], block_bytes(type, padded)}, DType::u8);
  Weight blocks = Weight(type, bytes.data, shape[0], padded).columns(0, shape[1]);
  if (scheme.reordered) blocks.column_order = Tensor::dense(this, DType::i32, {shape[1]});
  return blocks;
}

Linear Weights::linear(const std::string& name, const Shape& shape, bool biased) {
  const DType announced = name.find(".experts.") == std::string::npos ? dtypes_.linear : dtypes_.experts;
  return {announced_weight(name, shape, announced), biased ? vector(name + ".bias", {shape[0]}) : Vector{}};
}

Linear Weights::plain_linear(const std::string& name, const Shape& shape) {
  if (name == "lm_head") return {announced_weight(name, shape, dtypes_.plain)};
  return {weight(name + ".weight", shape, dtypes_.plain)};
}

std::vector<Weight> Weights::stack(const std::string& name, const Shape& shape, Interval own) {
  const Weight all = weight(name, shape, dtypes_.experts);
  sizes_.stored_bytes -=
      (all.codes.bytes() + (all.scales ? all.scales.bytes() : 0)) / shape[0] * (shape[0] - own.size());
  std::vector<Weight> matrices;
  matrices.reserve(own.size());
  for (int64_t i = own.begin; i < own.end; ++i)
    matrices.emplace_back(all.codes[i], all.scales ? all.scales[i] : Tensor{});
  return matrices;
}

Linears Weights::rows(const Linear& whole, const std::vector<Interval>& ranges) {
  Linears parts;
  sizes_.stored_bytes -= whole.weight.bytes();
  for (const auto [begin, end] : ranges) {
    sizes_.stored_bytes += parts.emplace_back(whole.rows(begin, end)).weight.bytes();
  }
  return parts;
}

Linear Weights::columns(const Linear& whole, Interval own) {
  require((own.begin | own.end) % values_per_element(whole.weight.codes.dtype) == 0,
          "tensor_parallel_size {} would cut a matrix between two FP4 values of one byte", sharding().ranks);
  Linear part{whole.weight.columns(own.begin, own.end), sharding().rank == 0 ? whole.bias : Vector{}};
  if (!is_config_only() && part.weight.blocks && part.weight.column_order && !part.weight.planes)
    part.weight = without_unused_blocks(part.weight);
  sizes_.stored_bytes += part.weight.bytes() - whole.weight.bytes();
  return part;
}

void Weights::count(const Weight& weight, const MatrixOptions& options) {
  const int64_t values = weight.outputs() * weight.inputs();
  const int64_t coded_bytes = weight.is_quantised() ? weight.bytes() : 0;
  const int64_t block_bytes = weight.blocks ? weight.bytes() : 0;
  const int64_t float_values = !weight.is_quantised() || options.transposed ? values : 0;
  if (weight.codes.dtype == DType::bf16) sizes_.bf16_values += values;
  if (weight.blocks) sizes_.block_values += values;
  if (weight.blocks && !block_info(*weight.blocks).is_fine) sizes_.coarse_block_values += values;
  sizes_.coded_bytes += coded_bytes;
  sizes_.block_bytes += block_bytes;
  (options.use == Use::seldom ? sizes_.expert_values : sizes_.common_values) += float_values;
  if (options.use != Use::seldom) return sizes_.on_device.add(weight, options);

  if (layer_ >= std::ssize(sizes_.experts)) sizes_.experts.resize(layer_ + 1);
  ExpertSizes& experts = sizes_.experts[layer_];
  experts.on_device.add(weight, options);
  experts.coded_bytes += coded_bytes;
  experts.block_bytes += block_bytes;
  experts.expert_values += float_values;
}

std::unique_ptr<Matrix> Weights::matrix(const Linears& layers, const MatrixOptions& options) {
  MatrixSource source{
      .parts = {}, .input_sizes = options.input_sizes, .transposed = options.transposed, .use = options.use};
  Vector bias;
  int64_t outputs = 0;
  for (const auto& [weight, own_bias] : layers) {
    source.parts.push_back(weight);
    if (!own_bias.empty()) bias.resize(outputs);
    bias.insert(bias.end(), own_bias.begin(), own_bias.end());
    outputs += weight.outputs();
    count(weight, options);
  }
  if (backend_ == nullptr) return std::make_unique<Matrix>();

  if (!bias.empty()) bias.resize(outputs);
  source.bias = view(bias);
  Backend* host = options.use == Use::seldom && layer_ < in_ram_.layers ? in_ram_.backend : nullptr;
  const MatrixFormats& formats = host != nullptr ? in_ram_.formats : formats_;
  source.format = options.exact ? WeightFormat::float32 : formats.floats;
  source.activations = formats.activations;
  source.done_with = [checkpoint = checkpoint_](const Tensor& rows) { checkpoint->release(rows); };
  std::unique_ptr<Matrix> matrix = (host != nullptr ? host : backend_)->prepare(source);
  matrix->host = host;
  sizes_.held_bytes += matrix->bytes;
  return matrix;
}

Vector Weights::output_sizes(const Linears& layers, std::span<const float> input_sizes) const {
  Vector sizes;
  std::vector<std::byte> memory;
  for (const Linear& layer : layers) {
    if (backend_ == nullptr) {
      sizes.resize(sizes.size() + layer.weight.outputs(), 1);
    } else if (layer.weight.blocks) {
      const auto [slice, slice_sizes] = first_slice(layer, input_sizes, memory);
      add_output_sizes(slice, slice_sizes, sizes);
    } else {
      add_output_sizes(layer, input_sizes, sizes);
    }
  }
  return sizes;
}

Vector Weights::input_weight_sizes(const Weight& weight) const {
  return backend_ != nullptr ? farspan::input_weight_sizes({&weight, 1}) : Vector(weight.inputs(), 1);
}

}  // namespace farspan
