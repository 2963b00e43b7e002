#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "farspan/tensor.h"

namespace farspan {

// Memory other than the host's own, such as a GPU's. It outlives what it has handed out.
class Allocator {
 public:
  static constexpr int64_t kAlignment = 256;

  virtual ~Allocator() = default;
  virtual std::byte* allocate(int64_t bytes) = 0;
  virtual void release(std::byte* data) noexcept = 0;
};

// Address space that reads as zeros and takes memory only where it is written, in huge pages if large. With
// an allocator, it is that allocator's memory instead, uninitialised and taken at once.
class Reservation {
 public:
  explicit Reservation(int64_t bytes, Allocator* allocator = nullptr);  // throws std::bad_alloc
  ~Reservation();
  Reservation(Reservation&& other) noexcept;
  Reservation& operator=(Reservation&& other) noexcept;

  std::byte* data() const { return data_; }
  int64_t size() const { return size_; }

 private:
  std::byte* data_ = nullptr;
  int64_t size_ = 0;
  Allocator* allocator_ = nullptr;
};

// A stack of uninitialised memory, aligned to cache lines or as its allocator does. It keeps what it has
// grown to, so that a step no larger than an earlier one allocates nothing.
class Arena {
 public:
  // Gives back, when it ends, all that was taken while it lived.
  class Scope {
   public:
    explicit Scope(Arena& arena) : arena_(arena), block_(arena.block_), used_(arena.used_) {}
    ~Scope() { arena_.rewind(block_, used_); }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

    // What has been taken so far is not given back.
    void keep() {
      block_ = arena_.block_;
      used_ = arena_.used_;
    }

   private:
    Arena& arena_;
    size_t block_;
    int64_t used_;
  };

  std::byte* bytes(int64_t count);
  template <class T>
  T* array(int64_t count) {
    return reinterpret_cast<T*>(bytes(count * static_cast<int64_t>(sizeof(T))));
  }
  Tensor tensor(const Shape& shape, DType dtype = DType::f32) {
    return Tensor::dense(bytes(shape.elements() * size_of(dtype)), dtype, shape);
  }

  Arena() = default;
  explicit Arena(Allocator* allocator) : allocator_(allocator) {}
  ~Arena();
  Arena(Arena&&) = default;
  Arena& operator=(Arena&&) = delete;

 private:
  void rewind(size_t block, int64_t used);

  Allocator* allocator_ = nullptr;
  std::vector<Reservation> blocks_;
  size_t block_ = 0;
  int64_t used_ = 0;   // the bytes in use of blocks_[block_]
  int64_t reach_ = 0;  // the peak of used_
};

}  // namespace farspan
