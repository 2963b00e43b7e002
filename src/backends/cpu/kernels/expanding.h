#pragma once

// The primitives on bytes, for an instruction set with no instruction for them worth using.

using Shorts = int16_t __attribute__((vector_size(sizeof(Ints))));

constexpr bool kQuadsInShorts = true;
FARSPAN_INLINE Ints add_quad_products(Ints sums, Ints a, Ints b) {
  using Wrapping = uint16_t __attribute__((vector_size(sizeof(Ints))));
  return Ints(Wrapping(sums) + Wrapping(Shorts(a) << 8 >> 8) * (Wrapping(b) & 0xFF) +
              Wrapping(Shorts(a) >> 8) * (Wrapping(b) >> 8));
}

FARSPAN_INLINE Ints add_wide_quads(Ints sums, Ints a, Ints b) {
  return sums + total(add_pair_products(PairSums{}, add_quad_products(Ints{}, a, b), Ints{} + 0x10001));
}

constexpr int kMaxQuads = 1;
FARSPAN_INLINE void load_quads(const std::byte* p, int64_t /*stride*/, Ints (&out)[1]) {
  std::memcpy(out, p, sizeof out);
}
