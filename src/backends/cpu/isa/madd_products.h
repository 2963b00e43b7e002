#pragma once

// The products of integers on x86-64 without VNNI, for vectors of either width.

FARSPAN_INLINE PairSums add_pair_products(PairSums sums, Ints a, Ints b) {
  FARSPAN_MULTIPLY_ADD(vpmaddwd, vpaddd, sums, a, b);
  return sums;
}
FARSPAN_INLINE Ints total(PairSums sums) { return sums; }

constexpr bool kQuadsInShorts = true;
FARSPAN_INLINE Ints add_quad_products(Ints sums, Ints a, Ints b) {
  FARSPAN_MULTIPLY_ADD(vpmaddubsw, vpaddw, sums, b, a);
  return sums;
}

FARSPAN_INLINE Ints add_wide_quads(Ints sums, Ints a, Ints b) {
  FARSPAN_MULTIPLY_WIDEN_ADD(sums, b, a, Ints{} + 0x10001);
  return sums;
}
