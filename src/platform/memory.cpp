#include "platform/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <new>
#include <utility>

#include "core/integers.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes) void()
#define ASAN_UNPOISON_MEMORY_REGION(start, bytes) void()
#endif

namespace farspan {
namespace {

constexpr int64_t kHugePage = int64_t{2} << 20;
constexpr int64_t kCacheLine = 64;
constexpr int64_t kArenaBlock = int64_t{256} << 20;

}  // namespace

Reservation::Reservation(int64_t bytes, Allocator* allocator)
    : size_(std::max<int64_t>(bytes, 1)), allocator_(allocator) {
  if (allocator != nullptr) {
    data_ = allocator->allocate(size_);
    return;
  }
  const bool huge = size_ >= kHugePage;
  if (huge) size_ = round_up(size_, kHugePage);  // the kernel aligns such a mapping
  void* mapped =
      mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED) throw std::bad_alloc();
  if (huge) madvise(mapped, size_, MADV_HUGEPAGE);
  data_ = static_cast<std::byte*>(mapped);
}

Reservation::~Reservation() {
  if (data_ != nullptr) allocator_ != nullptr ? allocator_->release(data_) : void(munmap(data_, size_));
}

Reservation::Reservation(Reservation&& other) noexcept
    : data_(std::exchange(other.data_, nullptr)), size_(other.size_), allocator_(other.allocator_) {}

Reservation& Reservation::operator=(Reservation&& other) noexcept {
  std::swap(data_, other.data_);
  std::swap(size_, other.size_);
  std::swap(allocator_, other.allocator_);
  return *this;
}

// Under AddressSanitizer, the line after each allocation and all that was given back are off limits.
std::byte* Arena::bytes(int64_t count) {
  const int64_t taken =
      round_up(count + kCacheLine, allocator_ != nullptr ? Allocator::kAlignment : kCacheLine);
  while (block_ < blocks_.size() && used_ + taken > blocks_[block_].size()) {
    ++block_;
    used_ = 0;
  }
  if (block_ == blocks_.size()) {
    // Unlike address space, a block that was outgrown still costs its size.
    const auto roomy = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(taken)));
    blocks_.emplace_back(std::max(allocator_ != nullptr ? roomy : taken, kArenaBlock), allocator_);
  }
  std::byte* start = blocks_[block_].data() + used_;
  used_ += taken;
  reach_ = std::max(reach_, used_);
  ASAN_POISON_MEMORY_REGION(start, taken);
  ASAN_UNPOISON_MEMORY_REGION(start, count);
  return start;
}

void Arena::rewind(size_t block, int64_t used) {
  if (block == block_ && used < used_) ASAN_POISON_MEMORY_REGION(blocks_[block].data() + used, used_ - used);
  block_ = block;
  used_ = used;
}

Arena::~Arena() {
  for ([[maybe_unused]] const Reservation& block : blocks_) {
    ASAN_UNPOISON_MEMORY_REGION(block.data(), std::min(reach_, block.size()));
  }
}

}  // namespace farspan
