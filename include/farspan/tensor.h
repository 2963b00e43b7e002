#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>

namespace farspan {

// e4m3 is the 8-bit float without infinities, e8m0 a power of two, and e2m1x2 two 4-bit floats, the first in
// the low half of the byte.
enum class DType : uint8_t { f32, f16, bf16, i32, i64, u8, i16, e4m3, e8m0, e2m1x2 };

// Returns the bytes of one element.
constexpr int64_t size_of(DType dtype) {
  constexpr std::array<int64_t, 10> kBytes{4, 2, 2, 4, 8, 1, 2, 1, 1, 1};
  return kBytes[static_cast<size_t>(dtype)];
}

// The extents, or the strides, of a tensor.
class Shape {
 public:
  static constexpr int kMaxRank = 5;

  Shape() = default;
  Shape(std::initializer_list<int64_t> extents) : Shape(std::span(extents.begin(), extents.size())) {}
  explicit Shape(std::span<const int64_t> extents);

  int rank() const { return rank_; }
  // A negative axis counts from the end.
  int64_t operator[](int axis) const { return extents_[axis < 0 ? axis + rank_ : axis]; }
  int64_t& operator[](int axis) { return extents_[axis < 0 ? axis + rank_ : axis]; }
  int64_t elements() const;
  std::string str() const;
  bool operator==(const Shape&) const = default;

 private:
  std::array<int64_t, kMaxRank> extents_{};
  int rank_ = 0;
};

// A view of memory that something else owns. Strides count elements. A default-made tensor stands for
// "absent".
struct Tensor {
  void* data = nullptr;
  DType dtype = DType::f32;
  Shape shape;
  Shape strides;

  // Row-major with no gaps. Like a pointer cast, this does not keep track of constness.
  static Tensor dense(const void* data, DType dtype, const Shape& shape);

  explicit operator bool() const { return shape.rank() > 0; }
  int rank() const { return shape.rank(); }
  int64_t bytes() const { return shape.elements() * size_of(dtype); }
  bool is_dense() const;

  // The address of the element with these leading indices; the others are 0.
  template <class... Index>
  std::byte* address(Index... index) const {
    int64_t offset = 0;
    [[maybe_unused]] int axis = 0;
    ((offset += static_cast<int64_t>(index) * strides[axis++]), ...);
    return static_cast<std::byte*>(data) + offset * size_of(dtype);
  }
  template <class T, class... Index>
  T* at(Index... index) const {
    return reinterpret_cast<T*>(address(index...));
  }

  // Indices [begin, end) of one axis.
  Tensor slice(int axis, int64_t begin, int64_t end) const;
  // One index of the first axis, which goes away.
  Tensor operator[](int64_t index) const;
  // [..., n * width] -> [..., n, width]
  Tensor split_last(int64_t width) const;
  // [..., n, width] -> [..., n * width]; those two axes must have no gaps.
  Tensor join_last() const;
};

}  // namespace farspan
