#pragma once

// Keeps a scale positive, and above the norm of a row whose squares underflow.
constexpr float kMinSquares = 0x1p-110F;
constexpr float kMinValuePeak = 0x1p-46F;

// The size of a left operand's multiplier goes into its scale, which stays positive, and its sign into the
// words.
FARSPAN_INLINE float sign_of(float multiplier) {
  return multiplier > 0 ? 1.0F : multiplier < 0 ? -1.0F : 0.0F;
}
FARSPAN_INLINE float size_or_one(float multiplier) { return multiplier == 0 ? 1 : std::fabs(multiplier); }

// A row in memory, times optional factors.
template <DType kType>
struct ScaledRow {
  const void* data;
  int64_t width;
  const float* factors;

  FARSPAN_INLINE ScaledRow part(int64_t channel, int64_t channels) const {
    return {static_cast<const std::byte*>(data) + channel * size_of(kType), channels,
            factors != nullptr ? factors + channel : nullptr};
  }

  FARSPAN_INLINE Floats at(int64_t channel) const {
    const Floats x = load_within<kType>(data, channel, width);
    return factors != nullptr ? x * load_within(factors, channel, width) : x;
  }

  // Returns the sums of the squares, lane by lane.
  FARSPAN_INLINE Floats squares() const {
    Floats even{};
    Floats odd{};
    for (int64_t channel = 0; channel < width; channel += 2 * kLanes) {
      const Floats first = at(channel);
      const Floats second = at(channel + kLanes);
      even = fused(first, first, even);
      odd = fused(second, second, odd);
    }
    return even + odd;
  }

  // The largest magnitude of each lane. As integers, NaNs are larger than all else.
  FARSPAN_INLINE Ints peaks() const {
    Ints peak{};
    for (int64_t channel = 0; channel < width; channel += kLanes)
      peak = larger(peak, Ints(magnitude(at(channel))));
    return peak;
  }
  // Returns the row's largest magnitude in every lane.
  FARSPAN_INLINE Floats peak() const { return Floats(max_lanes(peaks())); }

  // Words [word, word + kLanes) of the row times `inverse_scale`.
  template <class A>
  FARSPAN_INLINE Ints words(int64_t word, Floats inverse_scale) const {
    if constexpr (kRounds<A>) {
      return low_halves(A::round(at(2 * word), inverse_scale),
                        A::round(at(2 * word + kLanes), inverse_scale));
    } else {
      return Ints(at(word) * inverse_scale);
    }
  }
};
