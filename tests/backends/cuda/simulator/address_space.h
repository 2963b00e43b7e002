#pragma once

#include <array>
#include <map>
#include <memory>

#include "backends/cuda/runtime/runtime.h"

namespace farspan::cuda::simulator {

// It starts as NaN in every float format, costs memory only where it is written, and ends within 256 bytes of
// a page that no one may touch.
class Allocation {
 public:
  Allocation(runtime::Memory kind, int64_t bytes, int gpu);
  ~Allocation();
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;

  runtime::Memory kind() const { return kind_; }
  int gpu() const { return gpu_; }
  std::byte* begin() const { return begin_; }
  std::byte* end() const { return begin_ + bytes_; }
  void set_reachable(bool reachable) const;

 private:
  runtime::Memory kind_;
  int gpu_;
  int64_t bytes_;
  int64_t paged_bytes_;
  std::byte* pages_;
  std::byte* begin_;
};

// The GPU's memory and pinned memory.
class AddressSpace {
 public:
  // Null if there is no room.
  std::byte* allocate(runtime::Memory kind, int64_t bytes, int gpu);
  void release(runtime::Memory kind, std::byte* data);
  // The one that the address lies in or at the end of, or null.
  std::shared_ptr<const Allocation> find(const void* address) const;
  // While it is not, any access to the GPU's memory is a segmentation fault.
  void set_gpu_reachable(bool reachable) const;

  int64_t& capacity(runtime::Memory kind) { return capacity_[static_cast<int>(kind)]; }
  int64_t free_bytes(runtime::Memory kind);

 private:
  std::map<const void*, std::shared_ptr<const Allocation>> allocations_;
  std::array<int64_t, 2> capacity_{int64_t{8} << 30, int64_t{8} << 30};
};

// Whether a word of unknown type points into the process's memory.
bool is_mapped(const void* word);

}  // namespace farspan::cuda::simulator
