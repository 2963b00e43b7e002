#pragma once

#include <compare>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace farspan {

// XXH3's 128 bits. It tells things apart; it does not stand up to someone who crafts a collision.
struct Digest {
  uint64_t low = 0;
  uint64_t high = 0;

  static Digest of(std::string_view bytes);
  static Digest random();
  // Chains a hash: returns the digest of this digest's bytes followed by the tokens'.
  Digest then(std::span<const int32_t> tokens) const;
  std::string hex() const;
  auto operator<=>(const Digest&) const = default;  // NOLINT(modernize-use-nullptr): a false alarm
};

// XXH3's 64 bits.
uint64_t checksum(const void* data, int64_t bytes, uint64_t seed);
// Gives the same value. `checksum` calls it on processors with AVX2.
uint64_t checksum_with_avx2(const void* data, int64_t bytes, uint64_t seed);

}  // namespace farspan
