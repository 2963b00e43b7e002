#pragma once

// These kernels read kLanes rows side by side, so that each lane works on a row of its own.

using Bits = uint32_t __attribute__((vector_size(sizeof(Ints))));

// Within each four lanes, takes the lanes of a and b in turn, out of their first or second half.
template <int kHalf, int... kLane>
FARSPAN_INLINE Bits zip_quads(Bits a, Bits b, std::integer_sequence<int, kLane...> /*lanes*/) {
  return __builtin_shufflevector(a, b, (kLane / 4 * 4 + 2 * kHalf + kLane / 2 % 2 + kLane % 2 * kLanes)...);
}

// Transposes each square of four lanes by four vectors.
FARSPAN_INLINE void transpose_quads(const Ints (&x)[4], Bits* out) {
  const Bits mixed[2][2] = {{zip_quads<0>(Bits(x[0]), Bits(x[2]), kLaneIndices),
                             zip_quads<0>(Bits(x[1]), Bits(x[3]), kLaneIndices)},
                            {zip_quads<1>(Bits(x[0]), Bits(x[2]), kLaneIndices),
                             zip_quads<1>(Bits(x[1]), Bits(x[3]), kLaneIndices)}};
  FARSPAN_UNROLL
  for (int half = 0; half < 2; ++half) {
    out[2 * half] = zip_quads<0>(mixed[half][0], mixed[half][1], kLaneIndices);
    out[2 * half + 1] = zip_quads<1>(mixed[half][0], mixed[half][1], kLaneIndices);
  }
}

// Lane r of words[i] gets word i of the kCount * 16 bytes at first + r * stride.
template <int kCount = kMaxQuads>
FARSPAN_INLINE void transpose_chunk(const std::byte* first, int64_t stride, Bits* words) {
  Ints x[kCount][4];
  FARSPAN_UNROLL
  for (int i = 0; i < 4; ++i) {
    Ints quads[kCount];
    load_quads(first + i * stride, 4 * stride, quads);
    FARSPAN_UNROLL
    for (int quad = 0; quad < kCount; ++quad) x[quad][i] = quads[quad];
  }
  FARSPAN_UNROLL
  for (int quad = 0; quad < kCount; ++quad) transpose_quads(x[quad], words + 4 * quad);
}

constexpr int kChunkBytes = 16 * kMaxQuads;

// The same for rows of kBytes with no gaps.
template <int kBytes>
FARSPAN_INLINE void transpose_rows(const void* rows, Bits* words) {
  static_assert(kBytes % kChunkBytes == 0);
#pragma GCC unroll 4
  for (int at = 0; at < kBytes; at += kChunkBytes)
    transpose_chunk(static_cast<const std::byte*>(rows) + at, kBytes, words + at / 4);
}

// Up to kBytes of each of kLanes rows, transposed chunk by chunk as a codec comes to them. A chunk may end
// after the bytes that are asked for, but never after kBytes.
template <int kBytes>
struct LaneRows {
  Bits words[ceil_div(kBytes, 4)];

  // Reads on from byte kBegin, before which all has been read, to kEnd.
  template <int kBegin, int kEnd>
  FARSPAN_INLINE void read(const std::byte* first, int64_t stride) {
    FARSPAN_UNROLL
    for (int at = round_up(kBegin, kChunkBytes); at < kEnd; at += kChunkBytes) {
      if (at + kChunkBytes <= kBytes) {
        transpose_chunk(first + at, stride, words + at / 4);
        continue;
      }
      if (at + 16 <= kBytes) transpose_chunk<1>(first + at, stride, words + at / 4);
      if constexpr (kBytes % 16 != 0) read_rest(first, stride);
    }
  }

  // Takes what follows the last whole 16 bytes out of the 16 that end the rows.
  FARSPAN_INLINE void read_rest(const std::byte* first, int64_t stride) {
    Bits last[5] = {};
    transpose_chunk<1>(first + kBytes - 16, stride, last);
    constexpr int kSkipped = (4 - kBytes % 4) % 4;
    FARSPAN_UNROLL
    for (int word = kBytes / 16 * 4; word * 4 < kBytes; ++word) {
      const int index = (4 * word - (kBytes - 16)) / 4;
      words[word] = last[index] >> 8 * kSkipped;
      if constexpr (kSkipped != 0) words[word] |= last[index + 1] << (32 - 8 * kSkipped);
    }
  }
};

FARSPAN_INLINE Floats from_f16_bits(Bits x) {
  const Ints halves = low_halves(Ints(x), Ints(x));
  return widen_f16(load<Halves>(&halves));
}

// A place in such rows.
struct LaneBytes {
  const Bits* words;
  int start = 0;

  FARSPAN_INLINE LaneBytes from(int offset) const { return {words, start + offset}; }

  // The low `count` bytes are those from `offset` on, and the others are unspecified.
  FARSPAN_INLINE Bits bytes(int offset, int count = 4) const {
    const int index = (start + offset) / 4;
    const int skipped = (start + offset) % 4;
    const Bits low = words[index] >> 8 * skipped;
    return skipped + count <= 4 ? low : low | words[index + 1] << (32 - 8 * skipped);
  }
  // Four codes of `bits` each, from bit `shift` of four bytes.
  FARSPAN_INLINE Bits codes(int offset, int shift, int bits) const {
    return bytes(offset) >> shift & 0x01010101U * ((1U << bits) - 1);
  }
  FARSPAN_INLINE Floats f16(int offset) const { return from_f16_bits(bytes(offset, 2)); }
};
