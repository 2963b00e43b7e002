#include "farspan/tensor.h"

#include <algorithm>

#include "core/dtype.h"
#include "core/error.h"

namespace farspan {
namespace {

Shape part_of(const Shape& shape, int begin, int end, std::initializer_list<int64_t> appended = {}) {
  std::array<int64_t, Shape::kMaxRank + 1> extents{};
  size_t rank = 0;
  for (int axis = begin; axis < end; ++axis) extents[rank++] = shape[axis];
  for (const int64_t extent : appended) extents[rank++] = extent;
  return Shape(std::span(extents.data(), rank));
}

}  // namespace

std::string_view name_of(DType dtype) {
  constexpr std::array<std::string_view, 10> kNames{
      "float32", "float16", "bfloat16",      "int32",          "int64",
      "uint8",   "int16",   "float8_e4m3fn", "float8_e8m0fnu", "float4_e2m1fn_x2"};
  return kNames[static_cast<size_t>(dtype)];
}

Shape::Shape(std::span<const int64_t> extents) : rank_(static_cast<int>(extents.size())) {
  require(extents.size() <= kMaxRank, "a tensor may have at most {} axes, got {}", kMaxRank, extents.size());
  std::copy(extents.begin(), extents.end(), extents_.begin());
}

int64_t Shape::elements() const {
  int64_t count = 1;
  for (int axis = 0; axis < rank_; ++axis) count *= extents_[axis];
  return count;
}

std::string Shape::str() const {
  std::string joined;
  for (int axis = 0; axis < rank_; ++axis) joined += text("{}{}", axis > 0 ? ", " : "", extents_[axis]);
  return "[" + joined + "]";
}

Tensor Tensor::dense(const void* data, DType dtype, const Shape& shape) {
  Shape strides = shape;
  int64_t stride = 1;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    strides[axis] = stride;
    stride *= shape[axis];
  }
  return {const_cast<void*>(data), dtype, shape, strides};
}

bool Tensor::is_dense() const {
  const Shape expected = dense(data, dtype, shape).strides;
  for (int axis = 0; axis < rank(); ++axis) {
    if (shape[axis] > 1 && strides[axis] != expected[axis]) return false;
  }
  return true;
}

Tensor Tensor::slice(int axis, int64_t begin, int64_t end) const {
  require(axis >= -rank() && axis < rank() && 0 <= begin && begin <= end && end <= shape[axis],
          "slice: [{}, {}) of axis {} lies outside the tensor", begin, end, axis);
  Tensor part = *this;
  part.data = address() + begin * strides[axis] * size_of(dtype);
  part.shape[axis] = end - begin;
  return part;
}

Tensor Tensor::operator[](int64_t index) const {
  return {slice(0, index, index + 1).data, dtype, part_of(shape, 1, rank()), part_of(strides, 1, rank())};
}

Tensor Tensor::split_last(int64_t width) const {
  require(rank() >= 1 && width > 0 && shape[-1] % width == 0, "split_last: {} does not divide the last axis",
          width);
  return {data, dtype, part_of(shape, 0, rank() - 1, {shape[-1] / width, width}),
          part_of(strides, 0, rank() - 1, {strides[-1] * width, strides[-1]})};
}

Tensor Tensor::join_last() const {
  require(rank() >= 2 && strides[-2] == shape[-1] * strides[-1], "join_last: needs two axes with no gaps");
  return {data, dtype, part_of(shape, 0, rank() - 2, {shape[-2] * shape[-1]}),
          part_of(strides, 0, rank() - 2, {strides[-1]})};
}

}  // namespace farspan
