#pragma once

// These kernels round floats into bytes. Both operands pass through the same Walsh-Hadamard transform, which
// changes no product but spreads a large channel over all the others.

enum class Side : uint8_t { left, right };

// kRotatedChannels channels, transformed. Word i has the ith value of each quarter.
struct RotatedUnit {
  static constexpr int kWords = kRotatedChannels / 4;
  static constexpr int kVectors = kWords / kLanes;  // vectors in a quarter of the unit
  Floats x[4 * kVectors];

  RotatedUnit() = default;
  template <DType kType>
  FARSPAN_INLINE RotatedUnit(const ScaledRow<kType>& row, int64_t channel) {
    FARSPAN_UNROLL
    for (int i = 0; i < 4 * kVectors; ++i) x[i] = across_lanes(row.at(channel + i * kLanes));
    FARSPAN_UNROLL
    for (int distance = 1; distance < 4 * kVectors; distance *= 2) {
      FARSPAN_UNROLL
      for (int i = 0; i < 4 * kVectors; ++i) {
        if ((i & distance) != 0) continue;
        const Floats first = x[i];
        x[i] = first + x[i + distance];
        x[i + distance] = first - x[i + distance];
      }
    }
  }

  template <int kDistance = 1>
  static FARSPAN_INLINE Floats across_lanes(Floats v) {
    const Floats signs = (counting(kLaneIndices) & kDistance) == 0 ? splat(1) : splat(-1);
    v = fused(v, signs, swap_lanes<kDistance>(v, kLaneIndices));
    if constexpr (2 * kDistance < kLanes) v = across_lanes<2 * kDistance>(v);
    return v;
  }

  // The largest lane of each is what Fixed8 bounds. As integers, NaNs are larger than all else.
  struct Sizes {
    Ints peak;
    Ints squares;

    template <Side kSide>
    FARSPAN_INLINE Ints scales() const {
      const Floats by_norm =
          square_root(Floats(squares)) * (1 / (kSide == Side::left ? Fixed8::kLeftNorm : Fixed8::kRightNorm));
      return larger(Ints(by_norm), Ints(Floats(peak) * (1 / Fixed8::kPeak)));
    }
  };

  // Returns the smallest scale that keeps the bounds, in every lane.
  template <Side kSide>
  FARSPAN_INLINE Floats scale() const {
    return Floats(max_lanes(sizes<kSide>().template scales<kSide>()));
  }

  template <Side kSide>
  FARSPAN_INLINE Sizes sizes() const {
    constexpr int kChunkVectors = std::max<int>(kChunkWords / kLanes, 1);
    Ints peak{};
    Ints max_squares{};
    FARSPAN_UNROLL
    for (int i = 0; i < 2 * kVectors; i += kChunkVectors) {
      Floats squares = splat(kMinSquares);
      FARSPAN_UNROLL
      for (int v = i; v < i + kChunkVectors; ++v) {
        const Floats a = x[v / kVectors * kVectors + v];
        const Floats b = x[v / kVectors * kVectors + v + kVectors];
        squares = fused(a, a, fused(b, b, squares));
        peak = larger(peak, larger(Ints(magnitude(a)), Ints(magnitude(b))));
        if constexpr (kSide == Side::left) peak = larger(peak, Ints(magnitude(a + b)));
      }
      max_squares = larger(max_squares, Ints(magnitude(sum_lanes<kChunkWords / kChunkVectors / 2>(squares))));
    }
    return {peak, max_squares};
  }

  template <Side kSide>
  FARSPAN_INLINE Ints words(int vector, Floats inverse_scale) const {
    Ints bytes{};
    FARSPAN_UNROLL
    for (int quarter = 0; quarter < 4; ++quarter)
      bytes |= (Fixed8::round(x[quarter * kVectors + vector], inverse_scale) & 0xFF) << 8 * quarter;
    return kSide == Side::left ? bytes : bytes ^ static_cast<int32_t>(0x80808080);
  }
};

// Returns one scale for a whole row.
template <Side kSide>
FARSPAN_INLINE Floats rotated_scale(const ScaledRow<DType::f32>& row, const RotatedUnit& first) {
  Floats scale = first.scale<kSide>();
  for (int64_t channel = kRotatedChannels; channel < row.width; channel += kRotatedChannels)
    scale = Floats(larger(Ints(scale), Ints(RotatedUnit(row, channel).scale<kSide>())));
  return scale;
}

// Each lane gets the sums of its kDistance * 2 neighbours, in the lanes of add_quad_products.
template <int kDistance>
FARSPAN_INLINE Ints sum_quad_lanes(Ints sums) {
  const Ints other = swap_lanes<kDistance>(sums, kLaneIndices);
  sums = kQuadsInShorts ? Ints(Wrapping(sums) + Wrapping(other)) : sums + other;
  if constexpr (kDistance > 1) sums = sum_quad_lanes<kDistance / 2>(sums);
  return sums;
}

// Stores the chunks of a unit, each after its offset: minus 128 times its bytes' sum. Returns the sum of
// those for VNNI.
FARSPAN_INLINE int32_t store_chunks(const RotatedUnit& unit, Floats inverse_scale, Word* out) {
  constexpr int kChunkVectors = std::max<int>(kChunkWords / kLanes, 1);
  Word words[RotatedUnit::kWords];
  Word offsets[RotatedUnit::kWords];
  FARSPAN_UNROLL
  for (int first = 0; first < RotatedUnit::kVectors; first += kChunkVectors) {
    Ints sums{};
    FARSPAN_UNROLL
    for (int v = first; v < first + kChunkVectors; ++v) {
      const Ints bytes = unit.words<Side::left>(v, inverse_scale);
      store(words + v * kLanes, bytes);
      sums = add_quad_products(sums, bytes, Ints{} + static_cast<int32_t>(0x80808080));
    }
    sums = sum_quad_lanes<kChunkWords / kChunkVectors / 2>(sums);
    store(offsets + first * kLanes, kQuadsInShorts ? Ints(-Wrapping(sums)) : -sums);
  }
  int32_t total = 0;
  FARSPAN_UNROLL
  for (int word = 0; word < RotatedUnit::kWords; word += kChunkWords, out += 1 + kChunkWords) {
    out[0] = offsets[word];
    std::memcpy(out + 1, words + word, kChunkWords * sizeof(Word));
    if constexpr (!kQuadsInShorts) total += load<int32_t>(offsets + word);
  }
  return total;
}

inline float round_left_to_bytes(const float* x, int64_t width, const float* factors, float multiplier,
                                 Word* out) {
  const ScaledRow<DType::f32> row{x, width, factors};
  const RotatedUnit first(row, 0);
  const Floats scale = rotated_scale<Side::left>(row, first);
  const Floats inverse_scale = sign_of(multiplier) / scale;
  int32_t offset = store_chunks(first, inverse_scale, out);
  for (int64_t channel = kRotatedChannels; channel < width; channel += kRotatedChannels)
    offset +=
        store_chunks(RotatedUnit(row, channel), inverse_scale, out + Fixed8::kGeometry.left_words(channel));
  if constexpr (!kQuadsInShorts) store(out, offset);
  return scale[0] * size_or_one(multiplier) * (1.0F / kRotatedChannels);  // the transform is not normalised
}

// The scales of kLanes units are found together.
inline void round_row_to_bytes(const float* x, int64_t inputs, const float* factors, const LeftRows& left,
                               int64_t row) {
  const ScaledRow<DType::f32> whole{x, inputs, factors};
  for (int64_t first = 0; first < inputs; first += kLanes * kRotatedChannels) {
    const int64_t count = std::min<int64_t>(kLanes, ceil_div(inputs - first, kRotatedChannels));
    RotatedUnit units[kLanes];
    Ints peaks[kLanes] = {};
    Ints squares[kLanes] = {};
    for (int64_t i = 0; i < count; ++i) {
      const int64_t channel = first + i * kRotatedChannels;
      const RotatedUnit unit = channel + kRotatedChannels <= inputs
                                   ? RotatedUnit(whole.part(channel, kRotatedChannels), 0)
                                   : RotatedUnit(whole, channel);
      const RotatedUnit::Sizes sizes = unit.sizes<Side::left>();
      peaks[i] = sizes.peak;
      squares[i] = sizes.squares;
      units[i] = unit;
    }
    const Floats scales = Floats(RotatedUnit::Sizes{max_each(peaks), max_each(squares)}.scales<Side::left>());
    float inverse_scale[kLanes];
    store(inverse_scale, 1 / scales);
    for (int64_t i = 0, slot = first / kRotatedChannels * left.rows + row; i < count;
         ++i, slot += left.rows) {
      Word* out = left.words + slot * Fixed8::kGeometry.left_stride();
      const int32_t offset = store_chunks(units[i], splat(inverse_scale[i]), out);
      if constexpr (!kQuadsInShorts) store(out, offset);
      left.scales[slot] = scales[i] * (1.0F / kRotatedChannels);
    }
  }
}
