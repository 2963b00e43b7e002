#include "platform/discard.h"

#include <sys/mman.h>
#include <unistd.h>

#include <memory>

namespace farspan {

void discard_memory(std::span<std::byte> part) {
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  void* start = part.data();
  size_t bytes = part.size();
  if (std::align(page, page, start, bytes) != nullptr) madvise(start, bytes / page * page, MADV_DONTNEED);
}

}  // namespace farspan
