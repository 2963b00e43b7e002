#pragma once

// Each file here defines the vector primitives of one instruction set, then includes kernels/all.h, both
// inside a target region and an anonymous namespace. Every shared header is included first, outside the
// region, so that the linker can never pick a copy of an inline function that needs instructions the
// processor lacks.
//
// The primitives:
//   Floats, Ints               vectors of kLanes 32-bit lanes
//   kTileRows, kTileVectors    the accumulators that a product keeps in registers
//   fused(a, b, c)             a * b + c
//   store_uncached(p, x)       a non-temporal store if there is one, to an aligned address
//   square_root(x)
//   Halves                     a vector of kLanes 16-bit lanes
//   load_bf16(p), load_bytes(p)  kLanes values at any alignment, as Floats and as Halves with their sign
//   widen_f16(x), narrow_f16(x)
//   low_halves(a, b)           the low 16 bits of each lane of a, then of b
//   PairSums, add_pair_products(sums, a, b), total(sums)    a.low * b.low + a.high * b.high, summed in int32
//   add_quad_products(sums, a, b)   the four products of a's signed bytes and b's unsigned ones
//                              (either may be the broadcast word: attention's probabilities are a `b`)
//   add_word_products(sums, a, b)   with VNNI, the same for one word a in memory
//   kQuadsInShorts             whether those go in pairs into two int16 that wrap, or all into one int32
//   add_signed_quads(sums, a, b)    if they do, the same of two signed bytes, into int32; a has no -128
//   load_quads(p, stride, out)   out[i] has the ith 16 bytes at each of kLanes / 4 addresses, i < kMaxQuads
//   look_up_bytes(table, x)    table[i] for each byte i of x, which is below 16, if kLooksUpBytes
//   expand_e4m3(p)             2 * kLanes codes times 16, as int16 with halves rounded up
//   expand_e2m1(p, halvings)   2 * kLanes codes, as kE2m1Values has them

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numbers>
#include <type_traits>
#include <utility>

#if defined(__x86_64__)
// GCC 12 warns about the deliberately undefined operands inside its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "backends/cpu/runtime/kernel_table.h"
#include "core/dtype.h"

#define FARSPAN_PRAGMA(words) _Pragma(#words)
#ifdef __clang__
#define FARSPAN_BEGIN_TARGET(features) \
  FARSPAN_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define FARSPAN_END_TARGET FARSPAN_PRAGMA(clang attribute pop)
#else
#define FARSPAN_BEGIN_TARGET(features) FARSPAN_PRAGMA(GCC push_options) FARSPAN_PRAGMA(GCC target(features))
#define FARSPAN_END_TARGET FARSPAN_PRAGMA(GCC pop_options)
#endif

// Arrays of vectors stay in registers only if every loop over them is unrolled and every call is inlined.
// Under AddressSanitizer, unrolling would multiply the checks and the time to compile them.
#ifdef __SANITIZE_ADDRESS__
#define FARSPAN_UNROLL
#else
#define FARSPAN_UNROLL _Pragma("GCC unroll 32")
#endif
#define FARSPAN_INLINE inline __attribute__((always_inline))
