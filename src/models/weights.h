#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "core/sharding.h"
#include "models/packed_format.h"
#include "ops/backend.h"

namespace farspan {

// A few f32 values that a model keeps for itself. Empty stands for "absent".
using Vector = std::vector<float>;

inline Tensor view(const Vector& values) {
  return values.empty() ? Tensor{} : Tensor::dense(values.data(), DType::f32, {std::ssize(values)});
}

inline Tensor view(const Vector& values, int64_t width) { return view(values).split_last(width); }

// A linear layer in the checkpoint.
struct Linear {
  Linear rows(int64_t begin, int64_t end) const {
    return {weight.rows(begin, end), bias.empty() ? bias : Vector(bias.begin() + begin, bias.begin() + end)};
  }

  Weight weight;  // [out, in]
  Vector bias{};
};
using Linears = std::vector<Linear>;  // stacked along the output

inline Linears stacked(std::initializer_list<Linears> parts) {
  Linears all;
  for (const Linears& part : parts) all.insert(all.end(), part.begin(), part.end());
  return all;
}

// The rows that Ops::take_rows reads.
struct Table {
  Weight stored;
  // A device reads only floats and blocks in order, so for it any other table is widened into `memory`.
  Weight readable = stored;
  std::vector<std::byte> memory{};
};

// See MatrixSource.
struct MatrixOptions {
  Tensor input_sizes{};
  bool exact = false;  // the matrix is held in float32, whatever the model's format: for routers
  bool transposed = false;
  Use use = Use::always;
};

// The dtypes of tensors that a config announces. A checkpoint's own headers override them.
struct StoredDTypes {
  DType plain = DType::bf16;
  DType linear = DType::bf16;
  DType experts = DType::bf16;
  PackedFormat packed{};  // the tensors of integers do not say what they mean without it
};

// What a GPU takes for some weights, with their padding.
struct DeviceBytes {
  void add(const Weight& weight, const MatrixOptions& options = {});
  int64_t in(WeightFormat floats) const { return floats == WeightFormat::float32 ? exact : rounded; }

  int64_t rounded = 0;
  int64_t exact = 0;  // the bytes if every matrix is held in float32
};

// The routed experts of one layer.
struct ExpertSizes {
  DeviceBytes on_device{};
  // These are their parts of those of WeightSizes.
  int64_t coded_bytes = 0;
  int64_t block_bytes = 0;
  int64_t expert_values = 0;
};

struct WeightSizes {
  int64_t stored_bytes = 0;  // the size in the checkpoint of all the tensors that this rank reads
  int64_t coded_bytes = 0;   // the size of the quantised matrices
  // The weights and the bytes of those of them that are blocks, and the weights whose type is not fine.
  int64_t block_values = 0;
  int64_t block_bytes = 0;
  int64_t coarse_block_values = 0;
  // The weights of the other matrices, which a back end may keep in a format of its own.
  int64_t common_values = 0;
  int64_t expert_values = 0;
  int64_t bf16_values = 0;             // those of them that the checkpoint has in bfloat16
  int64_t held_bytes = 0;              // the size of all matrices, as the back end reads them
  DeviceBytes on_device{};             // the tables and all matrices but the routed experts
  std::vector<ExpertSizes> experts{};  // one for each layer, up to the last that has experts

  // The bytes of all matrices, if those of floats are held in `format`, without the scales of that format.
  int64_t bytes_in(WeightFormat format) const {
    return code_bytes(format, common_values + expert_values) + coded_bytes;
  }
};

// How much of a model is loaded. No pass may go further.
struct LayerRange {
  int64_t layers = std::numeric_limits<int64_t>::max();
  bool last_feed_forward = true;
  bool head = true;
  Sharding sharding{};  // this rank's part of each layer
  bool draft_head = false;
};

// Beside a device, the routed experts of the first `layers` go to a back end on the host.
struct ExpertsInRam {
  int64_t layers = 0;
  Backend* backend = nullptr;
  MatrixFormats formats{};
};

// Takes tensors from a checkpoint, checked against the shapes that the config implies, to a back end.
class Weights {
 public:
  // The names under which a tensor may be stored, the likeliest first.
  using Spellings = std::function<std::vector<std::string>(const std::string&)>;

  // With no back end the checks are the same, but no matrix is read, and none can be run.
  Weights(const Checkpoint& checkpoint, Backend* backend, const LayerRange& layer_range = {},
          const MatrixFormats& formats = {}, PackedFormat packed = {})
      : checkpoint_(&checkpoint),
        backend_(backend),
        formats_(formats),
        layer_range_(layer_range),
        dtypes_{.packed = std::move(packed)} {}
  // With no checkpoint the weights are config-only: each tensor that is asked for is granted, and only its
  // size counts.
  explicit Weights(const StoredDTypes& dtypes, const LayerRange& layer_range = {})
      : layer_range_(layer_range), dtypes_(dtypes) {}

  const LayerRange& layer_range() const { return layer_range_; }
  const Sharding& sharding() const { return layer_range_.sharding; }
  // These two return this object, or beyond the layer range config-only weights, which open no file.
  // Routed experts count as those of the layer that was last named here.
  Weights& of_feed_forward(int64_t layer) {
    layer_ = layer;
    return layer_range_.last_feed_forward || layer + 1 < layer_range_.layers ? *this : beyond();
  }
  Weights& of_head() { return layer_range_.head ? *this : beyond(); }

  void keep_in_ram(const ExpertsInRam& experts) { in_ram_ = experts; }
  bool is_config_only() const { return checkpoint_ == nullptr; }
  void respell(Spellings spellings) { spellings_ = std::move(spellings); }
  bool contains(const std::string& name) const;
  Shape shape(const std::string& name) const;

  // Returns a tensor in its own float format, and still in the file.
  Tensor mapped(const std::string& name, const Shape& shape);
  // A device takes its copy now, before its memory is shared out.
  Table table(const std::string& name, const Shape& shape);
  Vector vector(const std::string& name, const Shape& shape);
  // Each index is checked to be from 0 to `count` - 1.
  std::vector<int32_t> indices(const std::string& name, const Shape& shape, int64_t count);
  // NAME.weight [out, in], quantised or not, and NAME.bias if `biased`.
  Linear linear(const std::string& name, const Shape& shape, bool biased = false);
  // Like `linear`, for a layer that a quantised model normally keeps in floats.
  Linear plain_linear(const std::string& name, const Shape& shape);
  // Returns the matrices `own` of NAME [count, out, in].
  std::vector<Weight> stack(const std::string& name, const Shape& shape, Interval own);

  // These return this rank's shard of a layer; the rest is never read. With rows it has some of the outputs.
  // With columns it has a term of their sum, and only rank 0 has the bias.
  Linears rows(const Linear& whole, const std::vector<Interval>& ranges);
  Linear rows(const Linear& whole, Interval own) { return rows(whole, std::vector{own})[0]; }
  Linear columns(const Linear& whole, Interval own);

  // Makes one matrix of layers that read the same input, stacked along the output.
  std::unique_ptr<Matrix> matrix(const Linears& layers, const MatrixOptions& options = {});
  // The typical size of each output of a layer whose inputs are independent and of the given sizes. With
  // blocks it is estimated from one slice of each row.
  Vector output_sizes(const Linears& layers, std::span<const float> input_sizes) const;
  // The size of each input's weights, over that of an ordinary input's.
  Vector input_weight_sizes(const Weight& weight) const;

  // Returns the sizes of the tensors that have been taken so far.
  const WeightSizes& sizes() const { return sizes_; }

 private:
  Weights& beyond();
  void count(const Weight& weight, const MatrixOptions& options);
  bool is_stored(const std::string& stored) const;
  std::string stored_name(const std::string& name) const;
  Tensor take(const std::string& stored, const Shape& shape, DType announced);
  Weight weight(const std::string& name, const Shape& shape, DType announced);
  Weight announced_weight(const std::string& module, const Shape& shape, DType unless_packed);

  const Checkpoint* checkpoint_ = nullptr;
  Backend* backend_ = nullptr;
  MatrixFormats formats_;
  LayerRange layer_range_;
  ExpertsInRam in_ram_;
  int64_t layer_ = 0;
  std::unique_ptr<Weights> beyond_;
  StoredDTypes dtypes_;
  Spellings spellings_;
  WeightSizes sizes_;
  int64_t tensors_ = 0;
};

}  // namespace farspan
