#pragma once

// Vector helpers for codes that stay in the order of their row. Bytes move fast only within their 16.

using Bytes = uint8_t __attribute__((vector_size(sizeof(Ints))));
constexpr auto kByteIndices = std::make_integer_sequence<int, sizeof(Ints)>();

FARSPAN_INLINE Ints low_nibbles(Ints x) { return x & 0x0F0F0F0F; }
FARSPAN_INLINE Ints high_nibbles(Ints x) { return low_nibbles(Ints(Wrapping(x) >> 4)); }

// Within each 16 bytes, takes those of a and b in turn, out of their first or second half.
template <int kHalf, int... kByte>
FARSPAN_INLINE Ints zip_bytes(Ints a, Ints b, std::integer_sequence<int, kByte...> /*bytes*/) {
  return Ints(__builtin_shufflevector(
      Bytes(a), Bytes(b), (kByte / 16 * 16 + 8 * kHalf + kByte % 16 / 2 + kByte % 2 * 4 * kLanes)...));
}

// Within each four lanes, takes the first or second pair of a, and then that of b.
template <int kHalf, int... kLane>
FARSPAN_INLINE Ints zip_pairs(Ints a, Ints b, std::integer_sequence<int, kLane...> /*lanes*/) {
  return __builtin_shufflevector(a, b, (kLane / 4 * 4 + 2 * kHalf + kLane % 2 + kLane / 2 % 2 * kLanes)...);
}

FARSPAN_INLINE Ints fold_quads(Ints a, Ints b) {
  return Ints(zip_quads<0>(Bits(a), Bits(b), kLaneIndices) + zip_quads<1>(Bits(a), Bits(b), kLaneIndices));
}

// Lane i of each four gets the sum of the lanes of rows[i].
FARSPAN_INLINE Ints sum_four(const Ints (&rows)[4]) {
  Ints sums = fold_quads(fold_quads(rows[0], rows[2]), fold_quads(rows[1], rows[3]));
  if constexpr (kLanes > 4) sums += swap_lanes<4 % kLanes>(sums, kLaneIndices);
  if constexpr (kLanes > 8) sums += swap_lanes<8 % kLanes>(sums, kLaneIndices);
  return sums;
}

// These add products with a vector `a` in memory. An instruction set may have overloads that save its load.
template <class Sums>
FARSPAN_INLINE Sums add_stored_pairs(Sums sums, const void* a, Ints b) {
  return add_pair_products(sums, load<Ints>(a), b);
}
template <class Sums>
FARSPAN_INLINE Sums add_stored_quads(Sums sums, const void* a, Ints b) {
  return add_quad_products(sums, load<Ints>(a), b);
}
