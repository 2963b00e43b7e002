#include "backends/cuda/rows/rows.h"

#include "backends/cuda/rows/row_args.h"
#include "backends/cuda/rows/row_views.h"
#include "core/dtype.h"
#include "core/error.h"

namespace farspan::cuda {
namespace {

// `x` is [T, D] or [T, H, D]. Integers move as the bits of a float32.
StridedRows strided_rows(const Tensor& x) {
  const int64_t size = size_of(x.dtype);
  return {.rows = {x.at<char>(), x.strides[0] * size, x.rank() == 3 ? x.strides[1] * size : 0},
          .channel_stride = x.strides[-1] * size,
          .number = x.dtype == DType::i32 ? Number::f32 : number_of(x.dtype)};
}

void copy_rows(const Tensor& x, const int32_t* ids, const Tensor& out, Stream stream) {
  require((is_float(x.dtype) && is_float(out.dtype)) || (x.dtype == DType::i32 && out.dtype == DType::i32),
          "CUDA cannot convert rows of {} to {}", name_of(x.dtype), name_of(out.dtype));
  if (out.shape.elements() == 0) return;
  launch_copy({.from = strided_rows(x),
               .ids = ids,
               .to = strided_rows(out),
               .tokens = out.shape[0],
               .heads = out.rank() == 3 ? out.shape[1] : 1,
               .width = out.shape[-1],
               .vectorized = is_vectorizable(x) && is_vectorizable(out)},
              stream);
}

// `x` is [T, D] or [T, H, D].
NormArgs norm_args(const Tensor& x, const Tensor& weight, float eps, const Tensor& out) {
  const int64_t heads = x.rank() == 3 ? x.shape[1] : 1;
  require(heads < 1 << 16, "CUDA normalises fewer than 2^16 heads at once, got {}", heads);
  return {.x = rows_of<const float>(x),
          .weight = weight.at<float>(),
          .eps = eps,
          .out = rows_of<float>(out),
          .tokens = extent_of(x, 0),
          .heads = static_cast<int>(heads),
          .width = extent_of(x, -1)};
}

RowsInPlace in_place(const Tensor& x) {
  return {rows_of<float>(x), extent_of(x, 0), extent_of(x, 1), extent_of(x, 2)};
}

}  // namespace

void take_rows(const Tensor& table, const Tensor& ids, const Tensor& out, Stream stream) {
  copy_rows(table, ids.at<int32_t>(), out, stream);
}

void convert(const Tensor& x, const Tensor& out, Stream stream) { copy_rows(x, nullptr, out, stream); }

void rms_norm(const Tensor& x, const Tensor& weight, float eps, const Tensor& out, Stream stream) {
  if (x.shape.elements() == 0) return;
  launch_rms_norm(norm_args(x, weight, eps, out),
                  is_vectorizable(x) && is_vectorizable(out) && (!weight || is_vectorizable(weight)), stream);
}

void layer_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, float eps, const Tensor& out,
                Stream stream) {
  if (x.shape.elements() > 0) launch_layer_norm(norm_args(x, weight, eps, out), bias.at<float>(), stream);
}

void rope_angles(const Tensor& positions, const Tensor& frequencies, float scale, const Tensor& out,
                 Stream stream) {
  if (out.shape.elements() == 0) return;
  launch_rope_angles({.positions = positions.at<int32_t>(),
                      .frequencies = frequencies.at<float>(),
                      .scale = scale,
                      .out = rows_of<float>(out),
                      .tokens = extent_of(out, 0),
                      .pairs = extent_of(out, 2)},
                     stream);
}

void rope(const Tensor& x, const Tensor& angles, Rotation rotation, Stream stream) {
  if (x.shape.elements() == 0) return;
  launch_rope({.x = rows_of<float>(x),
               .angles = rows_of<const float>(angles),
               .interleaved = rotation != Rotation::half_split,
               .back = rotation == Rotation::interleaved_back,
               .tokens = extent_of(x, 0),
               .heads = extent_of(x, 1),
               .pairs = extent_of(angles, 2)},
              stream);
}

void hadamard(const Tensor& x, Stream stream) {
  if (x.shape.elements() > 0) launch_hadamard(in_place(x), stream);
}

void round_as(const Tensor& x, const Coding& coding, Stream stream) {
  if (x.shape.elements() == 0) return;
  launch_round_as(in_place(x), number_of(coding.codes), static_cast<int>(coding.group_in(x.shape[2])),
                  stream);
}

void mark_non_finite(const Tensor& x, int32_t mark, const Tensor& marks, Stream stream) {
  if (x.shape.elements() > 0) launch_mark_non_finite(in_place(x), mark, marks.at<int32_t>(), stream);
}

}  // namespace farspan::cuda
