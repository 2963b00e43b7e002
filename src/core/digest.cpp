#include "core/digest.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <random>

#include "core/error.h"

namespace farspan {

Digest Digest::of(std::string_view bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return {hash.low64, hash.high64};
}

Digest Digest::random() {
  std::random_device device;
  std::uniform_int_distribution<uint64_t> any;
  return {any(device), any(device)};
}

Digest Digest::then(std::span<const int32_t> tokens) const {
  return of(std::string(reinterpret_cast<const char*>(this), sizeof(Digest))
                .append(reinterpret_cast<const char*>(tokens.data()), tokens.size_bytes()));
}

std::string Digest::hex() const { return text("{:016x}{:016x}", high, low); }

uint64_t checksum(const void* data, int64_t bytes, uint64_t seed) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") != 0) return checksum_with_avx2(data, bytes, seed);
#endif
  return XXH3_64bits_withSeed(data, bytes, seed);
}

}  // namespace farspan
