#pragma once

// All but the products of integers, which depend on VNNI.

constexpr int kLanes = 8;
constexpr int kTileRows = 6;  // On Zen 3, 3 to 5 rows are no faster.
constexpr int kTileVectors = 2;
constexpr bool kMultipliesByLane = false;
using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));
using Halves = int16_t __attribute__((vector_size(16)));
using PairSums = Ints;

FARSPAN_INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
FARSPAN_INLINE void store_uncached(float* p, Floats x) { _mm256_stream_ps(p, x); }
FARSPAN_INLINE Floats square_root(Floats x) { return _mm256_sqrt_ps(x); }

FARSPAN_INLINE __m128i load_halves(const void* p) { return _mm_loadu_si128(static_cast<const __m128i*>(p)); }
FARSPAN_INLINE Floats load_bf16(const void* p) {
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_halves(p)), 16));
}
FARSPAN_INLINE Halves load_bytes(const void* p) { return Halves(_mm_cvtepi8_epi16(_mm_loadu_si64(p))); }
FARSPAN_INLINE Floats widen_f16(Halves x) { return _mm256_cvtph_ps(__m128i(x)); }
FARSPAN_INLINE Halves narrow_f16(Floats x) { return Halves(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

FARSPAN_INLINE Ints low_halves(Ints a, Ints b) {
  const __m256i by_half = _mm256_packus_epi32(__m256i(a & 0xFFFF), __m256i(b & 0xFFFF));
  return Ints(_mm256_permute4x64_epi64(by_half, 0b11'01'10'00));
}

constexpr int kMaxQuads = 1;
FARSPAN_INLINE void load_quads(const std::byte* p, int64_t stride, Ints (&out)[1]) {
  out[0] = Ints(_mm256_inserti128_si256(_mm256_castsi128_si256(load_halves(p)), load_halves(p + stride), 1));
}
constexpr bool kLooksUpBytes = true;
FARSPAN_INLINE Ints look_up_bytes(const std::array<int8_t, 16>& table, Ints x) {
  return Ints(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_halves(table.data())), __m256i(x)));
}

FARSPAN_INLINE Ints multiply_fractions(Ints a, Ints b) {
  return Ints(_mm256_mulhrs_epi16(__m256i(a), __m256i(b)));
}
