#pragma once

// The arguments of the kernels behind rows.h, router.h and mixing.h, and the calls that launch them. None
// takes an empty batch.

#include "backends/cuda/device/channel_views.h"

namespace farspan::cuda {

// [T, H, D] of f32, f16 or bf16, at any address, with strides in bytes.
struct StridedRows {
  Rows<char> rows;
  int64_t channel_stride = 0;
  Number number = Number::f32;
};

struct CopyArgs {
  StridedRows from;
  const int32_t* ids = nullptr;  // optional: the row of `from` for each token
  StridedRows to;
  int64_t tokens = 0;
  int64_t heads = 0;
  int64_t width = 0;
  bool vectorized = false;  // each side is contiguous vectors of four values, aligned to their size
};
void launch_copy(const CopyArgs& args, Stream stream);

struct NormArgs {
  Rows<const float> x;
  const float* weight = nullptr;  // optional
  float eps = 0;
  Rows<float> out;
  int tokens = 0;
  int heads = 0;
  int width = 0;
};
// `aligned` says that all rows, the weight too, are vectors of four values.
void launch_rms_norm(const NormArgs& args, bool aligned, Stream stream);
void launch_layer_norm(const NormArgs& args, const float* bias, Stream stream);

struct AngleArgs {
  const int32_t* positions = nullptr;
  const float* frequencies = nullptr;
  float scale = 0;
  Rows<float> out;
  int tokens = 0;
  int pairs = 0;
};
void launch_rope_angles(const AngleArgs& args, Stream stream);

struct RopeArgs {
  Rows<float> x;
  Rows<const float> angles;
  bool interleaved = false;
  bool back = false;
  int tokens = 0;
  int heads = 0;
  int pairs = 0;
};
void launch_rope(const RopeArgs& args, Stream stream);

// [T, H, D], changed in place.
struct RowsInPlace {
  Rows<float> x;
  int tokens = 0;
  int heads = 0;
  int width = 0;
};
void launch_hadamard(const RowsInPlace& rows, Stream stream);
void launch_round_as(const RowsInPlace& rows, Number code, int group, Stream stream);
void launch_mark_non_finite(const RowsInPlace& rows, int32_t mark, int32_t* marks, Stream stream);

constexpr int kMaxRoutedExperts = 16384;
constexpr int kMaxExpertGroups = 512;

struct RouterArgs {
  enum class Affinity : uint8_t { softmax, sigmoid, sqrt_softplus };

  Rows<const float> logits;
  Rows<int32_t> chosen;
  int tokens = 0;
  int experts = 0;
  int top_k = 0;
  Affinity affinity = Affinity::softmax;
};
struct ChoiceArgs {
  const float* bias = nullptr;  // optional
  int groups = 1;
  int kept_groups = 1;
};
void launch_choose_experts(const RouterArgs& router, const ChoiceArgs& args, Stream stream);

struct WeighingArgs {
  bool renormalize = false;
  float scale = 0;
  Rows<float> weights;
};
void launch_routing_weights(const RouterArgs& router, const WeighingArgs& args, Stream stream);

constexpr int kMaxMixedStreams = 16;  // kMaxStreams

struct StreamWeightArgs {
  Rows<const float> y;
  const float* base = nullptr;
  const float* scales = nullptr;
  Rows<float> out;
  int tokens = 0;
  int streams = 0;
  bool reading_only = false;
  int rounds = 0;
  float eps = 0;
};
void launch_stream_weights(const StreamWeightArgs& args, Stream stream);

struct MixArgs {
  Rows<const float> weights;
  Rows<const float> x;
  Rows<float> out;
  int tokens = 0;
  int inputs = 0;
  int outputs = 0;
  int width = 0;
  bool add = false;
  bool vectorized = false;  // means what CopyArgs::vectorized does
};
void launch_mix(const MixArgs& args, Stream stream);

constexpr int kMaxPooledRows = 256;  // two groups of kMaxRatio

struct PoolArgs {
  Rows<const float> fresh;
  PagedBytes earlier;
  int page_rows = 0;
  SequencesView sequences;
  Rows<const int32_t> ranges;
  Rows<const float> biases;
  int ratio = 0;
  int half = 0;  // half of a row's channels: `width`, or twice that if groups overlap
  Rows<float> out;
  int tokens = 0;
  int width = 0;
};
void launch_pool(const PoolArgs& args, Stream stream);

}  // namespace farspan::cuda
