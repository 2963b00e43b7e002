#pragma once

// The instructions of AVX-512 and AVX-VNNI that isa/ names, made of AVX2's. The compiler splits the other
// operations on 16 lanes by itself. An intrinsic that is missing here does not compile.

#include "backends/cpu/isa/prelude.h"

#undef FARSPAN_BEGIN_TARGET
#ifdef __clang__
#define FARSPAN_BEGIN_TARGET(features) \
  FARSPAN_PRAGMA(clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function))
#else
#define FARSPAN_BEGIN_TARGET(features) \
  FARSPAN_PRAGMA(GCC push_options) FARSPAN_PRAGMA(GCC target("avx2,fma,f16c"))
#endif

// Unrolled and inlined, the split vectors would take many minutes to compile.
#undef FARSPAN_UNROLL
#define FARSPAN_UNROLL
#undef FARSPAN_INLINE
#define FARSPAN_INLINE inline

FARSPAN_BEGIN_TARGET()
namespace farspan::stand_in {
namespace {

// A vector as its parts of 256 bits, or as its elements.
template <class Part, class Vector>
union Parts {
  Vector whole;
  Part at[sizeof(Vector) / sizeof(Part)];
};

template <class Vector, class Half>
inline Vector joined(Half low, Half high) {
  return Parts<Half, Vector>{.at = {low, high}}.whole;
}
template <class Part, class Vector>
inline Part part(Vector x, int index) {
  return Parts<Part, Vector>{x}.at[index];
}
template <class Part>
inline __m512i with_part(__m512i x, Part value, int index) {
  Parts<Part, __m512i> parts{x};
  parts.at[index] = value;
  return parts.whole;
}

// These faults are the processor's too.
inline void require_aligned(const void* p) {
  if (reinterpret_cast<uintptr_t>(p) % 64 != 0) __builtin_trap();
}

// Applies an instruction to each 256 bits.
template <auto kInstruction, class Vector, class... Others>
inline Vector by_parts(Vector first, Others... others) {
  if constexpr (sizeof(Vector) == 32) {
    return Vector(kInstruction(__m256i(first), __m256i(others)...));
  } else {
    return joined<Vector>(kInstruction(part<__m256i>(first, 0), part<__m256i>(others, 0)...),
                          kInstruction(part<__m256i>(first, 1), part<__m256i>(others, 1)...));
  }
}

inline __m256i vpaddd(__m256i a, __m256i b) { return _mm256_add_epi32(a, b); }
inline __m256i vpaddw(__m256i a, __m256i b) { return _mm256_add_epi16(a, b); }
inline __m256i vpmaddwd(__m256i a, __m256i b) { return _mm256_madd_epi16(a, b); }
inline __m256i vpmaddubsw(__m256i a, __m256i b) { return _mm256_maddubs_epi16(a, b); }
inline __m256i vpmulhrsw(__m256i a, __m256i b) { return _mm256_mulhrs_epi16(a, b); }
inline __m256i vpshufb(__m256i a, __m256i b) { return _mm256_shuffle_epi8(a, b); }
inline __m256i vsqrtps(__m256i a) { return __m256i(_mm256_sqrt_ps(__m256(a))); }
inline __m256i vfmaddps(__m256i a, __m256i b, __m256i c) {
  return __m256i(_mm256_fmadd_ps(__m256(a), __m256(b), __m256(c)));
}
inline __m256i vpdpwssd(__m256i sums, __m256i a, __m256i b) { return vpaddd(sums, vpmaddwd(a, b)); }
// Unsigned bytes of `a` times signed ones of `b`. Unlike vpmaddubsw, it does not saturate.
inline __m256i vpdpbusd(__m256i sums, __m256i a, __m256i b) {
  sums = vpdpwssd(sums, a & _mm256_set1_epi16(0xFF), _mm256_srai_epi16(_mm256_slli_epi16(b, 8), 8));
  return vpdpwssd(sums, _mm256_srli_epi16(a, 8), _mm256_srai_epi16(b, 8));
}

inline __m512i shuffle_quads(__m512i a, __m512i b, int choices) {
  Parts<__m128i, __m512i> out{};
  for (int i = 0; i < 4; ++i) out.at[i] = part<__m128i>(i < 2 ? a : b, choices >> 2 * i & 3);
  return out.whole;
}

}  // namespace
}  // namespace farspan::stand_in
FARSPAN_END_TARGET

#undef FARSPAN_PIN
#define FARSPAN_PIN(x)
#undef FARSPAN_MULTIPLY_ADD
#define FARSPAN_MULTIPLY_ADD(multiply, add, sums, a, b) \
  sums = FARSPAN_DO(add, sums, FARSPAN_DO(multiply, a, b))
#undef FARSPAN_MULTIPLY_WIDEN_ADD
#define FARSPAN_MULTIPLY_WIDEN_ADD(sums, a, b, ones) \
  sums = FARSPAN_DO(vpdpwssd, sums, FARSPAN_DO(vpmaddubsw, a, b), ones)
#undef FARSPAN_VEX_DOT
#define FARSPAN_VEX_DOT(dot, sums, a, b) sums = FARSPAN_DO(dot, sums, a, b)
#undef FARSPAN_EVEX_DOT
#define FARSPAN_EVEX_DOT(dot, sums, a, b) sums = FARSPAN_DO(dot, sums, a, b)
#undef FARSPAN_EVEX_DOT_OF_WORD
#define FARSPAN_EVEX_DOT_OF_WORD(dot, sums, a, word) sums = FARSPAN_DO(dot, sums, a, (word) + Ints{})

#define FARSPAN_DO(instruction, ...) stand_in::by_parts<stand_in::instruction>(__VA_ARGS__)
// Each half of `x` gives one half of a Result.
#define FARSPAN_BY_HALVES(Result, intrinsic, Half, x, ...)                                   \
  stand_in::joined<Result>(intrinsic(stand_in::part<Half>(x, 0) __VA_OPT__(, ) __VA_ARGS__), \
                           intrinsic(stand_in::part<Half>(x, 1) __VA_OPT__(, ) __VA_ARGS__))

// Without optimisation, those that take a constant are macros already.
#undef _mm512_cvtps_ph
#undef _mm512_inserti32x4
#undef _mm512_inserti64x4
#undef _mm512_shuffle_i32x4
#undef _mm512_slli_epi32

#define _mm512_broadcast_i32x4(x) \
  stand_in::joined<__m512i>(_mm256_broadcastsi128_si256(x), _mm256_broadcastsi128_si256(x))
// What a cast leaves undefined is not zero here.
#define _mm512_castsi128_si512(x) stand_in::with_part(__m512i{} - 1, x, 0)
#define _mm512_castsi256_si512(x) stand_in::with_part(__m512i{} - 1, x, 0)
#define _mm512_castsi512_ps(x) __m512(x)
#define _mm512_cvtepu16_epi32(x) FARSPAN_BY_HALVES(__m512i, _mm256_cvtepu16_epi32, __m128i, x)
#define _mm512_cvtph_ps(x) FARSPAN_BY_HALVES(__m512, _mm256_cvtph_ps, __m128i, x)
#define _mm512_cvtps_ph(x, rounding)                                                 \
  stand_in::joined<__m256i>(_mm256_cvtps_ph(stand_in::part<__m256>(x, 0), rounding), \
                            _mm256_cvtps_ph(stand_in::part<__m256>(x, 1), rounding))
#define _mm512_fmadd_ps(a, b, c) FARSPAN_DO(vfmaddps, a, b, c)
#define _mm512_inserti32x4(x, quad, index) stand_in::with_part(x, quad, index)
#define _mm512_inserti64x4(x, half, index) stand_in::with_part(x, half, index)
#define _mm512_mulhrs_epi16(a, b) FARSPAN_DO(vpmulhrsw, a, b)
#define _mm512_shuffle_epi8(table, indices) FARSPAN_DO(vpshufb, table, indices)
#define _mm512_shuffle_i32x4(a, b, choices) stand_in::shuffle_quads(a, b, choices)
#define _mm512_slli_epi32(x, count) FARSPAN_BY_HALVES(__m512i, _mm256_slli_epi32, __m256i, x, count)
#define _mm512_sqrt_ps(x) FARSPAN_DO(vsqrtps, x)
#define _mm512_stream_ps(p, x) (stand_in::require_aligned(p), std::memcpy(p, &(x), sizeof(__m512)))
