#pragma once

// Floats into words. The rounding of a row depends on that row alone. A NaN or an infinity goes into the
// row's step, from where it reaches just the results that use the row.

// Keeps a step positive, and above the norm of a row whose squares underflow.
constexpr float kLeastSquares = 0x1p-110F;
constexpr float kLeastValuePeak = 0x1p-46F;

// A row in memory, times optional factors.
template <DType kType>
struct ScaledRow {
  const void* data;
  int64_t width;
  const float* factors;

  FARSPAN_INLINE Floats at(int64_t channel) const {
    const Floats x = load_within<kType>(data, channel, width);
    return factors != nullptr ? x * load_within(factors, channel, width) : x;
  }

  // Lane sums of the squares.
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

  // The largest magnitude, in every lane. As integers, NaNs are larger than all else.
  FARSPAN_INLINE Floats peak() const {
    Ints peak{};
    for (int64_t channel = 0; channel < width; channel += kLanes)
      peak = larger(peak, Ints(magnitude(at(channel))));
    return Floats(max_lanes(peak));
  }

  // Words [word, word + kLanes) of the row times `per_step`.
  template <class A>
  FARSPAN_INLINE Ints words(int64_t word, Floats per_step) const {
    if constexpr (kRounds<A>) {
      return low_halves(A::round(at(2 * word), per_step), A::round(at(2 * word + kLanes), per_step));
    } else {
      return Ints(at(word) * per_step);
    }
  }
};

template <class A>
FARSPAN_INLINE Floats right_step(Floats squares) {
  if constexpr (kRounds<A>) return square_root(squares + kLeastSquares) * (1 / A::kRightNorm);
  return splat(1);
}

// Values meet a probability of 0 where a query does not see them, so even in float32 they must be finite: a
// row that is not is stored as zeros, with NaN for its step.
template <class A>
FARSPAN_INLINE Floats value_step(Floats peak) {
  if constexpr (kRounds<A>) return larger(splat(kLeastValuePeak), peak) * (1 / A::kValuePeak);
  return peak * 0 + 1;
}

// kLanes words of as many columns, into at most `words` lines of a strip.
FARSPAN_INLINE void store_transposed(Ints (&square)[kLanes], int64_t words, Word* lines) {
  transpose(square);
  FARSPAN_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if (i < words) store(lines + i * kStripColumns, square[i]);
  }
}

template <class A>
float round_left(const float* x, int64_t width, const float* factors, float scale, Word* out) {
  const ScaledRow<DType::f32> row{x, width, factors};
  Floats step = splat(1);
  if constexpr (kRounds<A>) {
    const Floats norm = square_root(sum_lanes(row.squares()) + kLeastSquares);
    step = larger(row.peak() * (1 / A::kPeak), norm * (1 / A::kLeftNorm));
  }
  // The size of the scale goes into the step, which stays positive, and its sign into the words.
  const Floats per_step = splat(scale > 0 ? 1.0F : scale < 0 ? -1.0F : 0.0F) / step;
  for (int64_t word = 0; word * A::kDepth < width; word += kLanes) {
    store(out + word, row.words<A>(word, per_step));
  }
  return scale == 0 ? step[0] : step[0] * std::fabs(scale);
}

// kLanes columns of a strip.
template <class A, DType kType>
void pack_columns(const std::byte* const* rows, int64_t width, const float* factors, Word* strip) {
  Floats squares[kLanes] = {};
  if constexpr (kRounds<A>) {
    for (int r = 0; r < kLanes; ++r) squares[r] = ScaledRow<kType>{rows[r], width, factors}.squares();
  }
  const Floats steps = right_step<A>(sum_each(squares));
  store(strip, steps);
  float per_step[kLanes];
  store(per_step, 1 / steps);

  const int64_t words = ceil_div(width, A::kDepth);
  for (int64_t word = 0; word < words; word += kLanes) {
    Ints square[kLanes];
    FARSPAN_UNROLL
    for (int r = 0; r < kLanes; ++r) {
      square[r] = ScaledRow<kType>{rows[r], width, factors}.template words<A>(word, splat(per_step[r]));
    }
    store_transposed(square, words - word, strip + (1 + word) * kStripColumns);
  }
}

template <class A>
void pack_strip(const std::byte* const* rows, DType dtype, int64_t width, const float* factors, Word* strip) {
  const auto pack = dtype == DType::bf16  ? pack_columns<A, DType::bf16>
                    : dtype == DType::f16 ? pack_columns<A, DType::f16>
                                          : pack_columns<A, DType::f32>;
  for (int column = 0; column < kStripColumns; column += kLanes) {
    pack(rows + column, width, factors, strip + column);
  }
}

template <class A>
void write_key(const BlockLayout& layout, const ScaledRow<DType::f32>& key, Word* block, int64_t row) {
  const Floats step = right_step<A>(sum_lanes(key.squares()));
  block[row].real = step[0];
  for (int64_t word = 0; word < layout.key_words(); word += kLanes) {
    Word words[kLanes];
    store(words, key.words<A>(word, 1 / step));
    const int64_t count = std::min<int64_t>(kLanes, layout.key_words() - word);
    for (int64_t i = 0; i < count; ++i) block[(1 + word + i) * kStripColumns + row] = words[i];
  }
}

template <class A>
void write_value(const BlockLayout& layout, const ScaledRow<DType::f32>& value, Word* block, int64_t row) {
  const Floats peak = value.peak();
  const Floats step = value_step<A>(peak);
  block[layout.value_steps() + row].real = step[0];

  Word* line = block + layout.values() + row / A::kDepth * kStripColumns;
  for (int64_t channel = 0; channel < layout.value_strips() * kStripColumns; channel += kLanes) {
    Word* words = line + channel / kStripColumns * layout.value_strip_size() + channel % kStripColumns;
    if constexpr (kRounds<A>) {
      const Ints rounded = A::round(value.at(channel), 1 / step) & 0xFFFF;
      store(words, row % 2 == 0 ? rounded : (load<Ints>(words) & 0xFFFF) | rounded << 16);
    } else {
      store(words, peak < kInfinity ? value.at(channel) : Floats{});
    }
  }
}

template <class A>
void write_row(const BlockLayout& layout, const float* key, const float* factors, const float* value,
               Word* block, int64_t row) {
  write_key<A>(layout, {key, layout.key_width, factors}, block, row);
  write_value<A>(layout, {value, layout.value_width, nullptr}, block, row);
}
