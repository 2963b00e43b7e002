#pragma once

// These kernels round the inputs of a product with blocks.
//
// Stored codes allow neither a rotation nor a balance, so in 8 bits an outlier would take its neighbours'
// bits. A group whose peak stands out in its row is therefore refined: what the rounding lost is rounded to
// bytes too, and multiplied in a second pass over that group alone.

// A group is refined if its peak is so many times that of an ordinary one. In SmolLM2-1.7B that is one group
// in 50, and takes two thirds off the KL divergence.
constexpr float kRefinedPeak = 8;
constexpr float kMinGroupPeak = 0x1p-90F;

// One slice of a row, by unit. The last three are the same in all the units of a group.
template <int kUnitWords>
struct LeftSlice {
  static constexpr int64_t kStride = (kUnitWords + 3) * kSliceUnits;

  int32_t words[kUnitWords * kSliceUnits];
  int32_t offsets[kSliceUnits];
  float scales[kSliceUnits];
  float sums[kSliceUnits];  // minus the sum of rounded values and residuals; multiplies the weights' minima

  // Word `index`, counted from a unit's first. Products by lane need a unit's words side by side, and
  // otherwise they stay as the rounding leaves them.
  FARSPAN_INLINE const int32_t& word(int64_t unit, int index) const {
    if constexpr (kMultipliesByLane) return words[unit * kUnitWords + index];
    return words[index % kUnitWords * kSliceUnits + unit + index / kUnitWords];
  }
  // Sets one word of each of kLanes units.
  FARSPAN_INLINE void set_words(int unit, int index, Ints values) {
    if constexpr (kMultipliesByLane) {
      FARSPAN_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) words[(unit + lane) * kUnitWords + index] = values[lane];
    } else {
      store(words + index * kSliceUnits + unit, values);
    }
  }

  static FARSPAN_INLINE LeftSlice* at(Word* all, int64_t slot) {
    return reinterpret_cast<LeftSlice*>(all) + slot;
  }
};

// kLanes units, one in each lane.
template <class Dot, int kGroup, int kZero>
struct LeftUnits {
  using Slice = LeftSlice<Dot::kUnitWords>;
  static constexpr bool kSumsInShorts = kQuadsInShorts && kZero != kWideZero;

  Bits x[kUnitChannels];

  // Stores units from `unit` on, leaves what was lost in `x`, and returns each group's sum of the rounded
  // values.
  FARSPAN_INLINE Floats round(Floats scales, Slice& out, int unit) {
    const Floats inverse = 1 / scales;
    Floats sums{};
    Ints offsets{};
    FARSPAN_UNROLL
    for (int quad = 0; quad < 4; ++quad) {
      Bits codes[4];
      FARSPAN_UNROLL
      for (int i = 0; i < 4; ++i) {
        const auto value = Floats(x[4 * quad + i]);
        codes[i] = Bits(fused(value, inverse, splat(kRounder)));
        const Floats rounded = kRounder - Floats(codes[i]);
        sums += rounded;
        x[4 * quad + i] = Bits(fused(rounded, scales, value));
      }
      if constexpr (kTakesBytes<Dot>) {
        const auto words =
            Ints((codes[0] & 0xFF) | (codes[1] & 0xFF) << 8 | (codes[2] & 0xFF) << 16 | codes[3] << 24);
        out.set_words(unit, quad, words);
        if constexpr (kSumsInShorts && kZero != 0)
          offsets = add_quad_products(offsets, words, Ints(Bits{} + 0x01010101U * kZero));
      } else {
        FARSPAN_UNROLL
        for (int i = 0; i < 2; ++i)
          out.set_words(unit, 2 * quad + i, Ints((codes[i] & 0xFFFF) | codes[i + 2] << 16));
      }
    }
    if constexpr (kGroup > kUnitChannels) sums += swap_lanes<1>(sums, kLaneIndices);
    if constexpr (kSumsInShorts) {
      const auto other = Wrapping(kGroup == kUnitChannels ? Ints{} : swap_lanes<1>(offsets, kLaneIndices));
      store(out.offsets + unit, -(Wrapping(offsets) + other));
    } else {
      const auto biased = Bits(fused(sums, splat(kOffsetCode<kZero>), splat(kRounder)));
      store(out.offsets + unit, kQuadsInShorts ? biased - Bits(splat(kRounder)) : biased);
    }
    store(out.scales + unit, scales);
    return sums * scales;
  }
};

// Returns the peak of each unit's group, perhaps with the sums of its pairs. As integers, NaNs are larger
// than all else.
template <int kGroup, bool kOfPairs>
FARSPAN_INLINE Ints group_peaks(const float* x) {
  Ints peaks[kLanes] = {};
  FARSPAN_UNROLL
  for (int unit = 0; unit < kLanes; ++unit) {
    FARSPAN_UNROLL
    for (int i = 0; i < kUnitChannels; i += kLanes) {
      const Floats values = load(x + unit * kUnitChannels + i);
      auto sizes = Ints(magnitude(values));
      if constexpr (kOfPairs)
        sizes = larger(sizes, Ints(magnitude(values + swap_lanes<1>(values, kLaneIndices))));
      peaks[unit] = i == 0 ? sizes : larger(peaks[unit], sizes);
    }
  }
  const Ints peak = max_each(peaks);
  return kGroup == kUnitChannels ? peak : larger(peak, swap_lanes<1>(peak, kLaneIndices));
}

template <class Dot, int kGroup, int kZero>
void round_for_blocks(const float* x, int64_t inputs, const LeftRows& left, int64_t row) {
  using Units = LeftUnits<Dot, kGroup, kZero>;
  using Slice = typename Units::Slice;
  constexpr bool kRefines = kTakesBytes<Dot>;
  constexpr bool kBoundsPairs = kZero == kWideZero;
  // What was lost is at most half a unit, and one unit for a pair.
  constexpr float kResidualUnit = 1.0F / (kBoundsPairs ? 126 : 252);
  const int64_t slices = ceil_div(inputs, kSliceColumns);
  const int64_t full = inputs / kSliceColumns;
  alignas(kLineBytes) float padded[kSliceColumns];
  if (full < slices)
    std::fill(std::copy(x + full * kSliceColumns, x + inputs, padded), std::end(padded), 0.0F);
  const auto values_of = [&](int64_t slice) { return slice < full ? x + slice * kSliceColumns : padded; };

  for (int64_t slice = 0; slice < slices; ++slice) {
    for (int unit = 0; unit < kSliceUnits; unit += kLanes) {
      store(Slice::at(left.words, slice * left.rows + row)->scales + unit,
            group_peaks<kGroup, kBoundsPairs>(values_of(slice) + unit * kUnitChannels));
    }
  }
  // The top bits of a float are nearly its logarithm, so this is a geometric mean.
  const auto mean_level_up_to = [&](int32_t max_level) {
    Ints levels{};
    Ints counts{};
    for (int64_t slice = 0; slice < slices; ++slice) {
      for (int unit = 0; unit < kSliceUnits; unit += kLanes) {
        const Ints level = load<Ints>(Slice::at(left.words, slice * left.rows + row)->scales + unit) >> 20;
        const Ints counted = level > 0 && level <= max_level;
        levels += level & counted;
        counts -= counted;
      }
    }
    return sum_lanes(levels)[0] / std::max(sum_lanes(counts)[0], 1);
  };
  // An outlier in every head may reach half of the groups, so the ordinary ones are those below the mean.
  const int32_t ordinary =
      kRefines ? mean_level_up_to(mean_level_up_to(std::numeric_limits<int32_t>::max())) : 0;
  const Floats threshold = Floats(Ints{} + (ordinary << 20)) * kRefinedPeak;

  for (int64_t slice = 0, slot = row; slice < slices; ++slice, slot += left.rows) {
    Slice& out = *Slice::at(left.words, slot);
    int32_t refined = 0;
    for (int unit = 0; unit < kSliceUnits; unit += kLanes) {
      Units units;
      transpose_rows<kUnitChannels * sizeof(float)>(values_of(slice) + unit * kUnitChannels, units.x);
      const Floats peaks = load(out.scales + unit);
      const Floats scales = larger(splat(kMinGroupPeak), peaks) * (1 / Dot::kPeak);
      Floats sums = units.round(scales, out, unit);
      if constexpr (kRefines) {
        const Ints chosen = peaks > threshold;
        const Ints firsts = counting(kLaneIndices) % (kGroup / kUnitChannels) == 0;
        const int32_t bits = sum_lanes(chosen & firsts & (1 + Ints{}) << counting(kLaneIndices))[0];
        if (bits != 0) {
          refined |= bits << unit;
          sums += Floats(chosen &
                         Ints(units.round(scales * kResidualUnit, *Slice::at(left.residuals, slot), unit)));
        }
      }
      store(out.sums + unit, sums);
    }
    if constexpr (kRefines) left.refined[slot] = static_cast<uint16_t>(refined);
  }
}
