#include "backends/cuda/simulator/address_space.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <vector>

#include "core/error.h"
#include "core/integers.h"

namespace farspan::cuda::simulator {
namespace {

constexpr int64_t kNanBytes = 32 << 20;

int64_t page_bytes() { return sysconf(_SC_PAGESIZE); }

// Allocations are tiled with private mappings of this file.
int file_of_nan() {
  static const int file = [] {
    const int made = memfd_create("simulated GPU", MFD_CLOEXEC);
    const std::vector<uint8_t> ones(1 << 20, 0xFF);
    for (int64_t done = 0; done < kNanBytes; done += std::ssize(ones))
      FARSPAN_INVARIANT(write(made, ones.data(), ones.size()) == std::ssize(ones));
    return made;
  }();
  return file;
}

}  // namespace

Allocation::Allocation(runtime::Memory kind, int64_t bytes, int gpu)
    : kind_(kind), gpu_(gpu), bytes_(bytes), paged_bytes_(round_up(bytes, page_bytes())) {
  void* guarded = mmap(nullptr, paged_bytes_ + 2 * page_bytes(), PROT_NONE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  FARSPAN_INVARIANT(guarded != MAP_FAILED);
  pages_ = static_cast<std::byte*>(guarded) + page_bytes();
  begin_ = pages_ + paged_bytes_ - round_up(bytes, 256);
  for (int64_t done = 0; done < paged_bytes_; done += kNanBytes) {
    FARSPAN_INVARIANT(mmap(pages_ + done, std::min(kNanBytes, paged_bytes_ - done), PROT_NONE,
                           MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, file_of_nan(), 0) != MAP_FAILED);
  }
  if (kind == runtime::Memory::pinned) set_reachable(true);
}

Allocation::~Allocation() { munmap(pages_ - page_bytes(), paged_bytes_ + 2 * page_bytes()); }

void Allocation::set_reachable(bool reachable) const {
  FARSPAN_INVARIANT(mprotect(pages_, paged_bytes_, reachable ? PROT_READ | PROT_WRITE : PROT_NONE) == 0);
}

std::byte* AddressSpace::allocate(runtime::Memory kind, int64_t bytes, int gpu) {
  FARSPAN_INVARIANT(bytes > 0);
  if (bytes > free_bytes(kind)) return nullptr;
  const auto allocation = std::make_shared<const Allocation>(kind, bytes, gpu);
  allocations_.emplace(allocation->begin(), allocation);
  return allocation->begin();
}

void AddressSpace::release(runtime::Memory kind, std::byte* data) {
  const auto place = allocations_.find(data);
  FARSPAN_INVARIANT(place != allocations_.end() && place->second->kind() == kind);
  allocations_.erase(place);
}

std::shared_ptr<const Allocation> AddressSpace::find(const void* address) const {
  const auto after = allocations_.upper_bound(address);
  if (after == allocations_.begin()) return nullptr;
  const std::shared_ptr<const Allocation>& before = std::prev(after)->second;
  return address <= before->end() ? before : nullptr;
}

void AddressSpace::set_gpu_reachable(bool reachable) const {
  for (const auto& [data, allocation] : allocations_) {
    if (allocation->kind() == runtime::Memory::device) allocation->set_reachable(reachable);
  }
}

int64_t AddressSpace::free_bytes(runtime::Memory kind) {
  int64_t left = capacity(kind);
  for (const auto& [data, allocation] : allocations_) {
    if (allocation->kind() == kind) left -= allocation->end() - allocation->begin();
  }
  return std::max<int64_t>(left, 0);
}

// Lower words are sizes or pairs of small integers, which often fall into ASan's shadow memory.
bool is_mapped(const void* word) {
  const auto address = reinterpret_cast<uintptr_t>(word);
  unsigned char resident = 0;
  return address >> 45 != 0 &&
         mincore(reinterpret_cast<void*>(address - address % page_bytes()), 1, &resident) == 0;
}

}  // namespace farspan::cuda::simulator
