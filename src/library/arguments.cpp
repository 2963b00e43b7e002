#include "library/arguments.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>
#include <vector>

#include "core/dtype.h"
#include "core/error.h"

namespace farspan::library {
namespace {

bool last_axis_is_contiguous(const Tensor& tensor) {
  return tensor.strides[-1] == 1 || tensor.shape[-1] <= 1 || tensor.shape.elements() == 0;
}

}  // namespace

void check_shape(std::string_view name, const Tensor& tensor, std::string_view axes, const Shape& shape) {
  require(static_cast<bool>(tensor), "{}: expected {}, got none", name, axes);
  if (tensor.rank() != shape.rank()) refuse("{}: expected shape {}, got {}", name, axes, tensor.shape.str());
  Shape expected = shape;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    if (shape[axis] == kAnySize) expected[axis] = std::max<int64_t>(tensor.shape[axis], 0);
  }
  if (tensor.shape != expected) {
    refuse("{}: expected shape {} = {}, got {}", name, axes, expected.str(), tensor.shape.str());
  }
}

void check_floats(std::string_view name, const Tensor& tensor, std::string_view axes, const Shape& shape) {
  check_shape(name, tensor, axes, shape);
  require(is_float(tensor.dtype), "{}: expected dtype float32, float16 or bfloat16, got {}", name,
          name_of(tensor.dtype));
  require(last_axis_is_contiguous(tensor), "{}: the last axis must be contiguous, but its stride is {}", name,
          tensor.strides[-1]);
}

void check_queries(std::string_view name, const Tensor& q) {
  check_floats(name, q, "[T, H, D]", {kAnySize, kAnySize, kAnySize});
  require(q.shape[1] >= 1, "{}: expected at least one head, got none", name);
  require(q.shape[2] >= 1 && q.shape[2] <= kMaxChannels, "{}: expected a head width of 1 to {}, got {}", name,
          kMaxChannels, q.shape[2]);
}

void check_readable(std::string_view name, const PagedRows& cache, const Tensor& q) {
  const auto* plain = std::get_if<Tensor>(&cache);
  if (plain == nullptr || q.dtype == DType::f32) return;
  require(plain->dtype == q.dtype, "{}: expected dtype {}, as the queries have, got {}", name,
          name_of(q.dtype), name_of(plain->dtype));
}

void check_writable(std::string_view name, const Tensor& tensor) {
  if (tensor.shape.elements() == 0) return;
  std::vector<std::pair<int64_t, int64_t>> axes;  // the size of the stride, and the extent
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    if (tensor.shape[axis] > 1) axes.emplace_back(std::abs(tensor.strides[axis]), tensor.shape[axis]);
  }
  std::ranges::sort(axes);
  int64_t covered = 1;
  for (const auto& [stride, extent] : axes) {
    if (stride < covered) {
      refuse("{}: expected elements that do not overlap, got shape {} with strides {}", name,
             tensor.shape.str(), tensor.strides.str());
    }
    covered += stride * (extent - 1);
  }
}

float checked_scale(std::optional<double> scale, int64_t width) {
  const double value = scale.value_or(1 / std::sqrt(static_cast<double>(width)));
  require(std::abs(value) <= 1e30, "scale: expected a finite number of at most 1e30, got {}", value);
  return static_cast<float>(value);
}

Tensor with_axis(const Tensor& tensor, int axis) {
  const auto insert = [&](const Shape& shape) {
    std::array<int64_t, Shape::kMaxRank> extents{};
    for (int i = 0; i <= shape.rank(); ++i)
      extents.at(i) = i < axis ? shape[i] : i == axis ? 1 : shape[i - 1];
    return Shape(std::span(extents.data(), shape.rank() + 1));
  };
  return {tensor.data, tensor.dtype, insert(tensor.shape), insert(tensor.strides)};
}

RowPages row_pages(std::string_view name, const PagedRows& pages) {
  RowPages rows;
  if (const auto* fp8 = std::get_if<Fp8Pages>(&pages)) {
    fp8->validate();
    const Tensor scales = fp8->scales.rank() == 2 ? with_axis(fp8->scales, 2) : fp8->scales;
    const bool one_real_scale = scales.shape[2] == 1 && scales.dtype == DType::f32;
    rows.key = {with_axis(fp8->codes, 2), with_axis(scales, 2),
                one_real_scale ? Scaling::exact : Scaling::power_of_two};
    rows.key.codes.dtype = DType::e4m3;
    if (fp8->rope.shape[2] > 0) rows.key_rope = {with_axis(fp8->rope, 2)};
  } else {
    const auto& plain = std::get<Tensor>(pages);
    rows.key = {plain.rank() == 3 ? with_axis(plain, 2) : plain};
    check_floats(name, rows.key.codes, "[P, B, D] or [P, B, heads, D]",
                 {kAnySize, kAnySize, kAnySize, kAnySize});
  }
  rows.value_width = rows.key.width() + rows.key_rope.width();
  const Shape& shape = rows.key.codes.shape;
  constexpr int64_t kMax = std::numeric_limits<int32_t>::max();
  require(shape[0] < kMax && shape[1] >= 1 && shape[1] < kMax && shape[2] >= 1,
          "{}: expected under 2^31 pages, with at least one row and one head each, got {}, {} and {}", name,
          shape[0], shape[1], shape[2]);
  require(rows.value_width >= 1 && rows.value_width <= kMaxChannels,
          "{}: expected a width of 1 to {}, got {}", name, kMaxChannels, rows.value_width);
  return rows;
}

}  // namespace farspan::library
