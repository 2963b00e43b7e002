#pragma once

// All but the products of integers, which depend on VNNI.

constexpr int kLanes = 16;
constexpr int kTileRows = 6;
constexpr int kTileVectors = 4;
constexpr bool kMultipliesByLane = false;
using Floats = float __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));
using Halves = int16_t __attribute__((vector_size(32)));
using PairSums = Ints;

FARSPAN_INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
FARSPAN_INLINE void store_uncached(float* p, Floats x) { _mm512_stream_ps(p, x); }
FARSPAN_INLINE Floats square_root(Floats x) { return _mm512_sqrt_ps(x); }

FARSPAN_INLINE __m256i load_halves(const void* p) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(p));
}
FARSPAN_INLINE Floats load_bf16(const void* p) {
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load_halves(p)), 16));
}
FARSPAN_INLINE Halves load_bytes(const void* p) {
  return Halves(_mm256_cvtepi8_epi16(_mm_loadu_si128(static_cast<const __m128i*>(p))));
}
FARSPAN_INLINE Floats widen_f16(Halves x) { return _mm512_cvtph_ps(__m256i(x)); }
FARSPAN_INLINE Halves narrow_f16(Floats x) { return Halves(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

FARSPAN_INLINE Ints low_halves(Ints a, Ints b) {
  using Shorts = int16_t __attribute__((vector_size(64)));
  return Ints(__builtin_shufflevector(Shorts(a), Shorts(b), 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26,
                                      28, 30, 32, 34, 36, 38, 40, 42, 44, 46, 48, 50, 52, 54, 56, 58, 60,
                                      62));
}

FARSPAN_INLINE __m128i load_quad(const void* p) { return _mm_loadu_si128(static_cast<const __m128i*>(p)); }
constexpr int kMaxQuads = 2;
FARSPAN_INLINE void load_quads(const std::byte* p, int64_t stride, Ints (&out)[1]) {
  __m512i x = _mm512_inserti32x4(_mm512_castsi128_si512(load_quad(p)), load_quad(p + stride), 1);
  x = _mm512_inserti32x4(x, load_quad(p + 2 * stride), 2);
  out[0] = Ints(_mm512_inserti32x4(x, load_quad(p + 3 * stride), 3));
}
FARSPAN_INLINE void load_quads(const std::byte* p, int64_t stride, Ints (&out)[2]) {
  const __m512i low = _mm512_inserti64x4(_mm512_castsi256_si512(load_halves(p)), load_halves(p + stride), 1);
  const __m512i high =
      _mm512_inserti64x4(_mm512_castsi256_si512(load_halves(p + 2 * stride)), load_halves(p + 3 * stride), 1);
  out[0] = Ints(_mm512_shuffle_i32x4(low, high, 0b10'00'10'00));
  out[1] = Ints(_mm512_shuffle_i32x4(low, high, 0b11'01'11'01));
}
constexpr bool kLooksUpBytes = true;
FARSPAN_INLINE Ints look_up_bytes(const std::array<int8_t, 16>& table, Ints x) {
  return Ints(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load_quad(table.data())), __m512i(x)));
}

FARSPAN_INLINE Ints multiply_fractions(Ints a, Ints b) {
  return Ints(_mm512_mulhrs_epi16(__m512i(a), __m512i(b)));
}
