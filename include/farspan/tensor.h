#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>

namespace farspan {

enum class DType : uint8_t { f32, f16, bf16, i32, i64, u8 };

constexpr int64_t size_of(DType dtype) {
  constexpr std::array<int64_t, 6> kBytes{4, 2, 2, 4, 8, 1};
  return kBytes[static_cast<size_t>(dtype)];
}
constexpr bool is_float(DType dtype) {
  return dtype == DType::f32 || dtype == DType::f16 || dtype == DType::bf16;
}
std::string_view name_of(DType dtype);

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
