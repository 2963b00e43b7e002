#pragma once

// The products of integers with VNNI: AVX-VNNI for 8 lanes, and AVX-512's for 16.

FARSPAN_INLINE PairSums add_pair_products(PairSums sums, Ints a, Ints b) {
  if constexpr (kLanes == 8) {
    FARSPAN_VEX_DOT(vpdpwssd, sums, a, b);
  } else {
    FARSPAN_EVEX_DOT(vpdpwssd, sums, a, b);
  }
  return sums;
}
FARSPAN_INLINE Ints total(PairSums sums) { return sums; }

constexpr bool kQuadsInShorts = false;
FARSPAN_INLINE Ints add_quad_products(Ints sums, Ints a, Ints b) {
  if constexpr (kLanes == 8) {
    FARSPAN_VEX_DOT(vpdpbusd, sums, b, a);
  } else {
    FARSPAN_EVEX_DOT(vpdpbusd, sums, b, a);
  }
  return sums;
}

FARSPAN_INLINE Ints add_word_products(Ints sums, const int32_t& a, Ints b) {
  if constexpr (kLanes == 8) {
    sums = add_quad_products(sums, a + Ints{}, b);
  } else {
    FARSPAN_EVEX_DOT_OF_WORD(vpdpbusd, sums, b, a);
  }
  return sums;
}
