#pragma once

// The primitives on codes and bytes, for an instruction set with no instruction for them worth using.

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

// x * 2^shift, with halves rounded up.
FARSPAN_INLINE Ints shifted(Shorts x, Shorts shift) {
  const Shorts down = shift < 0 ? -shift : Shorts{};
  return Ints((x * ((1 + Shorts{}) << (shift + down)) + ((1 + Shorts{}) << down >> 1)) >> down);
}

FARSPAN_INLINE Ints expand_e4m3(const std::byte* codes) {
  using Bytes = int8_t __attribute__((vector_size(sizeof(Ints) / 2)));
  Bytes bytes;
  std::memcpy(&bytes, codes, sizeof bytes);
  const Shorts code = __builtin_convertvector(bytes, Shorts);
  const Shorts size = (code & 7) | 8;
  return shifted(code < 0 ? -size : size, (code >> 3 & 15) - 6);
}

FARSPAN_INLINE Ints expand_e2m1(const std::byte* codes, int halvings) {
  Shorts values{};
  for (int i = 0; i < 2 * kLanes; ++i)
    values[i] = kE2m1Values[halvings][static_cast<int>(codes[i / 2]) >> i % 2 * 4 & 15];
  return Ints(values);
}
