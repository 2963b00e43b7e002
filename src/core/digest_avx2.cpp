// Built with -mavx2, by which xxHash chooses its loop.
#if defined(__x86_64__)
#define XXH_INLINE_ALL
#include <xxhash.h>

#include "core/digest.h"

namespace farspan {

uint64_t checksum_with_avx2(const void* data, int64_t bytes, uint64_t seed) {
  return XXH3_64bits_withSeed(data, bytes, seed);
}

}  // namespace farspan
#endif
