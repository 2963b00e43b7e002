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

using Shorts = int16_t __attribute__((vector_size(32)));
using SignedBytes = int8_t __attribute__((vector_size(16)));

// table[index] in each byte, or zero where the index is negative.
FARSPAN_INLINE Shorts look_up(SignedBytes table, Shorts indices) {
  return Shorts(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(__m128i(table)), __m256i(indices)));
}

// The signed mantissa with its leading one, times a power of two whose two bytes the exponent looks up.
FARSPAN_INLINE Ints expand_e4m3(const std::byte* codes) {
  constexpr SignedBytes kPowers{0, 0, 1, 2, 4, 8, 16, 32, 64, -128, 0, 0, 0, 0, 0, 0};
  const auto code = Shorts(_mm256_cvtepi8_epi16(load_halves(codes)));
  // The high byte looks 8 lower, which is negative for small exponents.
  const Shorts power = look_up(kPowers, (code & 0x78) * 0x20 + (code >> 3 & 15) - 0x800);
  const __m256i mantissa = _mm256_sign_epi16(__m256i((code << 11 & 0x3800) | 0x4000), __m256i(code));
  return Ints(_mm256_mulhrs_epi16(mantissa, __m256i(power)));
}

FARSPAN_INLINE Ints expand_e2m1(const std::byte* codes, int halvings) {
  constexpr SignedBytes kValues{0, 8, 16, 24, 32, 48, 64, 96, 0, -8, -16, -24, -32, -48, -64, -96};
  const auto pairs = Ints(_mm256_cvtepu8_epi32(_mm_loadu_si64(codes)));
  const Shorts values = look_up(kValues, Shorts((pairs << 8 | pairs << 20) & 0x0F000F00));
  return Ints(
      _mm256_mulhrs_epi16(__m256i(values), _mm256_set1_epi16(static_cast<int16_t>(2048 >> halvings))));
}
