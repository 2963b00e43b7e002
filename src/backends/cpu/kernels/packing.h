#pragma once

// Floats into words. The rounding of a row depends on that row alone. A NaN or an infinity goes into the
// row's step, from where it reaches just the results that use the row.

template <class A>
FARSPAN_INLINE Floats right_step(Floats squares) {
  if constexpr (kRounds<A>) return square_root(squares + kMinSquares) * (1 / A::kRightNorm);
  return splat(1);
}

// Values meet a probability of 0 where a query does not see them, so even in float32 they must be finite: a
// row that is not is stored as zeros, with NaN for its step.
template <class A>
FARSPAN_INLINE Floats value_step(Floats peak) {
  if constexpr (kRounds<A>) return larger(splat(kMinValuePeak), peak) * (1 / A::kValuePeak);
  return peak * 0 + 1;
}

// kLanes words of as many columns, into at most `words` words of a strip.
template <class A = Fixed16>
FARSPAN_INLINE void store_transposed(Ints (&square)[kLanes], int64_t words, Word* lines) {
  transpose(square);
  FARSPAN_UNROLL
  for (int word = 0; word < kLanes; word += A::kBundle) {
    Bundle<A> bundle;
    FARSPAN_UNROLL
    for (int i = 0; i < A::kBundle; ++i) bundle.lines[i] = Shorts(square[word + i]);
    if (word < words) bundle.store_at(lines + word / A::kBundle * A::kStored * kStripColumns);
  }
}

template <class A>
FARSPAN_INLINE Floats left_step(const ScaledRow<DType::f32>& run) {
  if constexpr (kRounds<A>) {
    const Floats norm = square_root(sum_lanes(run.squares()) + kMinSquares);
    return larger(run.peak() * (1 / A::kPeak), norm * (1 / A::kLeftNorm));
  }
  return splat(1);
}

template <class A>
FARSPAN_INLINE void store_left(const ScaledRow<DType::f32>& run, Floats per_step, Word* out) {
  OwnProducts own;
  for (int64_t word = 0; word * A::kDepth < run.width; word += kLanes) {
    const Ints words = run.words<A>(word, per_step);
    store(out + word, words);
    if constexpr (kCrosses<A>) own.add(words);
  }
  if constexpr (kCrosses<A>) own.store_at(out + words_of(run.width, Fixed12::kBits));
}

template <class A>
float round_left(const float* x, int64_t width, const float* factors, float scale, Word* out) {
  const ScaledRow<DType::f32> run{x, width, factors};
  const Floats step = left_step<A>(run);
  store_left<A>(run, sign_of(scale) / step, out);
  return step[0] * size_or_one(scale);
}

// All the steps come first, so that their long chains of dependent instructions overlap.
template <class A, int kBits = A::kBits, int64_t kChannels = kGroupChannels>
void round_row(const float* x, int64_t inputs, const float* factors, const LeftRows& left, int64_t row) {
  const ScaledRow<DType::f32> whole{x, inputs, factors};
  const int64_t full = inputs / kChannels;
  for (int64_t group = 0; group < full; ++group)
    left.steps[group * left.rows + row] = left_step<A>(whole.part(group * kChannels, kChannels))[0];
  for (int64_t group = 0, slot = row; group * kChannels < inputs; ++group, slot += left.rows) {
    Word* out = left.words + slot * left_stride_of(kBits);
    if (group < full) {
      store_left<A>(whole.part(group * kChannels, kChannels), splat(1 / left.steps[slot]), out);
    } else {
      const ScaledRow<DType::f32> rest = whole.part(group * kChannels, inputs % kChannels);
      left.steps[slot] = round_left<A>(x + group * kChannels, rest.width, rest.factors, 1, out);
    }
  }
}

// kLanes columns of a strip.
template <DType kType>
void pack_byte_columns(const std::byte* const* rows, int64_t width, const float* factors, Word* strip,
                       WeightSpread* /*spread*/) {
  Ints squares[RotatedUnit::kVectors][kLanes];
  for (int r = 0; r < kLanes; ++r) {
    const RotatedUnit unit(ScaledRow<kType>{rows[r], width, factors}, 0);
    const Floats step = unit.step<Side::right>();
    strip[r].real = step[0];
    for (int v = 0; v < RotatedUnit::kVectors; ++v) squares[v][r] = unit.words<Side::right>(v, 1 / step);
  }
  for (int v = 0; v < RotatedUnit::kVectors; ++v)
    store_transposed(squares[v], kLanes, strip + (1 + v * kLanes) * kStripColumns);
}

template <class A, DType kType>
void pack_columns(const std::byte* const* rows, int64_t width, const float* factors, Word* strip,
                  WeightSpread* spread) {
  Floats steps = splat(1);
  if constexpr (A::kBits == 12) {
    static_assert(A::kValuePeak * A::kValuePeak * kGroupChannels <= A::kRightNorm * A::kRightNorm);
    Ints peaks[kLanes];
    for (int r = 0; r < kLanes; ++r) peaks[r] = ScaledRow<kType>{rows[r], width, factors}.peaks();
    const auto peak = Floats(max_each(peaks));
    steps = value_step<A>(peak);
    if (spread != nullptr) {
      Floats squares{};
      for (int r = 0; r < kLanes; ++r) squares += ScaledRow<kType>{rows[r], width, factors}.squares();
      spread->peaks += sum_lanes(peak * peak)[0];
      spread->means += sum_lanes(squares)[0] / static_cast<float>(width);
    }
    if constexpr (kType == DType::bf16) {
      // With a power of two, all but the smallest values are exact. That outweighs a step so much coarser.
      const Floats power = Floats(Ints(steps) & 0x7F800000) * 2;
      steps = power < 1.6F * steps ? power : steps;
    }
  } else if constexpr (kRounds<A>) {
    Floats squares[kLanes];
    for (int r = 0; r < kLanes; ++r) squares[r] = ScaledRow<kType>{rows[r], width, factors}.squares();
    steps = right_step<A>(sum_each(squares));
  }
  store(strip, steps);
  float per_step[kLanes];
  store(per_step, 1 / steps);

  const int64_t words = words_of(width, A::kBits);
  for (int64_t word = 0; word < words; word += kLanes) {
    Ints square[kLanes];
    FARSPAN_UNROLL
    for (int r = 0; r < kLanes; ++r) {
      square[r] = ScaledRow<kType>{rows[r], width, factors}.template words<A>(word, splat(per_step[r]));
    }
    store_transposed<A>(square, words - word, strip + (1 + word / A::kBundle * A::kStored) * kStripColumns);
  }
}

template <class A, DType kType>
constexpr auto columns_packer() {
  if constexpr (A::kBits == 8) {
    return pack_byte_columns<kType>;
  } else {
    return pack_columns<A, kType>;
  }
}

template <class A>
void pack_strip(const std::byte* const* rows, DType dtype, int64_t width, const float* factors, Word* strip,
                WeightSpread* spread) {
  const auto pack = dtype == DType::bf16  ? columns_packer<A, DType::bf16>()
                    : dtype == DType::f16 ? columns_packer<A, DType::f16>()
                                          : columns_packer<A, DType::f32>();
  for (int column = 0; column < kStripColumns; column += kLanes) {
    pack(rows + column, width, factors, strip + column, spread);
  }
}

// Some words of one column, from the start of a bundle.
template <class A>
FARSPAN_INLINE void store_down(Ints words, int64_t count, Word* column) {
  using Pair = int16_t __attribute__((vector_size(sizeof(Word))));
  Pair bundles[kLanes / A::kBundle][A::kBundle];
  store(bundles, words);
  for (int64_t i = 0; i < count / A::kBundle; ++i) {
    if constexpr (A::kBundle > 1) A::squeeze(bundles[i]);
    for (int line = 0; line < A::kStored; ++line, column += kStripColumns) store(column, bundles[i][line]);
  }
}

template <class A>
void write_key(const BlockLayout& layout, const ScaledRow<DType::f32>& key, Word* column) {
  Floats step = right_step<A>(sum_lanes(key.squares()));
  if constexpr (A::kBits == 12) step = larger(value_step<A>(key.peak()), step);
  column->real = step[0];
  for (int64_t word = 0; word < layout.key_words(); word += kLanes) {
    store_down<A>(key.words<A>(word, 1 / step), std::min<int64_t>(kLanes, layout.key_words() - word),
                  column + (1 + word / A::kBundle * A::kStored) * kStripColumns);
  }
}

template <>
inline void write_key<Fixed8>(const BlockLayout& /*layout*/, const ScaledRow<DType::f32>& key, Word* column) {
  const Floats step = rotated_step<Side::right>(key, RotatedUnit(key, 0));
  column->real = step[0];
  for (int64_t channel = 0; channel < key.width; channel += kRotatedChannels) {
    const RotatedUnit unit(key, channel);
    for (int v = 0; v < RotatedUnit::kVectors; ++v)
      store_down<Fixed8>(unit.words<Side::right>(v, 1 / step), kLanes,
                         column + (1 + channel / 4 + v * kLanes) * kStripColumns);
  }
}

template <class A>
void write_value(const BlockLayout& layout, const ScaledRow<DType::f32>& value, Word* block, int64_t row) {
  const Floats peak = value.peak();
  const Floats step = value_step<A>(peak);
  block[layout.value_steps() + row].real = step[0];

  const int64_t word = row / A::kDepth;
  Word* line = block + layout.values() + word / A::kBundle * A::kStored * kStripColumns;
  for (int64_t channel = 0; channel < layout.value_strips() * kStripColumns; channel += kLanes) {
    Word* words = line + channel / kStripColumns * layout.value_strip_size() + channel % kStripColumns;
    if constexpr (kRounds<A>) {
      const Ints rounded = A::round(value.at(channel), 1 / step) & 0xFFFF;
      Bundle<A> bundle(words);
      Shorts& own = bundle.lines[word % A::kBundle];
      own = Shorts(row % 2 == 0 ? rounded : (Ints(own) & 0xFFFF) | rounded << 16);
      bundle.store_at(words);
    } else {
      store(words, peak < kInfinity ? value.at(channel) : Floats{});
    }
  }
}

template <class K, class V>
void write_row(const BlockLayout& layout, const float* key, const float* key_factors, const float* value,
               const float* value_factors, Word* block, int64_t row) {
  write_key<K>(layout, {key, layout.key_width, key_factors}, block + row);
  write_value<V>(layout, {value, layout.value_width, value_factors}, block, row);
}
