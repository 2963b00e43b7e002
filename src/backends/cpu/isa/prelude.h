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
//   add_quad_products(sums, a, b)   the four products of a's signed bytes and b's unsigned ones; on Arm, b's
//                              are signed too
//   kQuadsInShorts             whether those go in pairs into two int16 that wrap, or all into one int32
//   add_wide_quads(sums, a, b)      if they go into int16, the same with each pair widened to int32 at once
//   add_word_products(sums, a, b)   with VNNI, the same for one word a in memory
//   kMultipliesByLane          whether tiles use these in place of broadcasts; see kernels/by_lane.h
//     add_lane_floats<i>(sums, a, b), add_lane_pairs<i>, add_lane_quads<i>   b times lane i of a
//     unzip_pairs(b)           the low halves of b's lanes and then the high ones, for add_lane_pairs
//     unzip_quads<zero>(b, out)     the same of b's even bytes and of its odd ones, less `zero`
//   load_quads(p, stride, out)   out[i] has the ith 16 bytes at each of kLanes / 4 addresses, i < kMaxQuads
//   look_up_bytes(table, x)    table[i] for each byte i of x below 16, and 0 for -128; fast if kLooksUpBytes
//   multiply_fractions(a, b)   a * b / 2^15 in each int16, with halves rounded up

#include <algorithm>
#include <bit>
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

#include "backends/cpu/isa/processor.h"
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

// All assembly on x86-64's vectors goes through these, so that the tests' stand-in can replace it.
#if defined(__x86_64__)
#define FARSPAN_PIN(x) asm volatile("" : "+v"(x))
// sums = add(sums, multiply(a, b)). In two statements, GCC hoists the products and runs out of registers. The
// products may overwrite an operand, without which a crossed tile would not fit.
#define FARSPAN_MULTIPLY_ADD(multiply, add, sums, a, b)                                                \
  do {                                                                                                 \
    Ints products;                                                                                     \
    asm(#multiply " %3, %2, %1\n\t" #add " %1, %0, %0" : "+v"(sums), "=v"(products) : "v"(a), "v"(b)); \
  } while (false)
// The same with vpmaddubsw, whose pairs are then multiplied by `ones` and summed in int32.
#define FARSPAN_MULTIPLY_WIDEN_ADD(sums, a, b, ones)                        \
  do {                                                                      \
    Ints products;                                                          \
    asm("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0" \
        : "+v"(sums), "=&v"(products)                                       \
        : "v"(a), "v"(b), "v"(ones));                                       \
  } while (false)
// With VNNI's intrinsics, GCC copies each accumulator to another register and back. Unless it is told, the
// assembler encodes even 256-bit operands as AVX-512.
#define FARSPAN_VEX_DOT(dot, sums, a, b) asm("%{vex%} " #dot " %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b))
#define FARSPAN_EVEX_DOT(dot, sums, a, b) asm(#dot " %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b))
#define FARSPAN_EVEX_DOT_OF_WORD(dot, sums, a, word) \
  asm(#dot " %2%{1to16%}, %1, %0" : "+v"(sums) : "v"(a), "m"(word))
#elif defined(__aarch64__)
#define FARSPAN_PIN(x) asm volatile("" : "+w"(x))
#else
#define FARSPAN_PIN(x)
#endif
