#include "backends/cuda/rows.h"

#include "backends/cuda/views.h"

namespace farspan::cuda {
namespace {

int extent(const Tensor& x, int axis) { return static_cast<int>(x.shape[axis]); }

}  // namespace

void rms_norm(const Tensor& x, const Tensor& weight, float eps, const Tensor& out, Stream stream) {
  if (x.shape.elements() == 0) return;
  launch_rms_norm({.x = rows_of<const float>(x),
                   .weight = weight.at<float>(),
                   .eps = eps,
                   .out = rows_of<float>(out),
                   .tokens = extent(x, 0),
                   .heads = extent(x, 1),
                   .width = extent(x, 2)},
                  stream);
}

void rope_angles(const Tensor& positions, const Tensor& frequencies, float scale, const Tensor& out,
                 Stream stream) {
  if (out.shape.elements() == 0) return;
  launch_rope_angles({.positions = positions.at<int32_t>(),
                      .frequencies = frequencies.at<float>(),
                      .scale = scale,
                      .out = rows_of<float>(out),
                      .tokens = extent(out, 0),
                      .pairs = extent(out, 2)},
                     stream);
}

void rope(const Tensor& x, const Tensor& angles, Rotation rotation, Stream stream) {
  if (x.shape.elements() == 0) return;
  launch_rope({.x = rows_of<float>(x),
               .angles = rows_of<const float>(angles),
               .interleaved = rotation != Rotation::half_split,
               .back = rotation == Rotation::interleaved_back,
               .tokens = extent(x, 0),
               .heads = extent(x, 1),
               .pairs = extent(angles, 2)},
              stream);
}

}  // namespace farspan::cuda
