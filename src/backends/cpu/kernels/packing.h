#pragma once

// These kernels round floats into words. The rounding of a row depends on that row alone. A NaN or an
// infinity goes into the row's scale, from where it reaches just the results that use the row.

template <class A>
FARSPAN_INLINE Floats right_scale(Floats squares) {
  if constexpr (kRounds<A>) return square_root(squares + kMinSquares) * (1 / A::kRightNorm);
  return splat(1);
}

// Values meet a probability of 0 where a query does not see them, so even in float32 they must be finite: a
// row that is not is stored as zeros, with NaN for its scale.
template <class A>
FARSPAN_INLINE Floats value_scale(Floats peak) {
  if constexpr (kRounds<A>) return larger(splat(kMinValuePeak), peak) * (1 / A::kValuePeak);
  return peak * 0 + 1;
}

// Stores kLanes words of as many columns into at most `words` words of a strip.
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
FARSPAN_INLINE Floats left_scale(const ScaledRow<DType::f32>& group) {
  if constexpr (kRounds<A>) {
    const Floats norm = square_root(sum_lanes(group.squares()) + kMinSquares);
    return larger(group.peak() * (1 / A::kPeak), norm * (1 / A::kLeftNorm));
  }
  return splat(1);
}

template <class A>
FARSPAN_INLINE void store_left(const ScaledRow<DType::f32>& group, Floats inverse_scale, Word* out) {
  OwnProducts own;
  for (int64_t word = 0; word * A::kDepth < group.width; word += kLanes) {
    const Ints words = group.words<A>(word, inverse_scale);
    store(out + word, words);
    if constexpr (kCrosses<A>) own.add(words);
  }
  if constexpr (kCrosses<A>) own.store_at(out + Fixed12::kGeometry.words(group.width));
}

template <class A>
float round_left(const float* x, int64_t width, const float* factors, float multiplier, Word* out) {
  const ScaledRow<DType::f32> group{x, width, factors};
  const Floats scale = left_scale<A>(group);
  store_left<A>(group, sign_of(multiplier) / scale, out);
  return scale[0] * size_or_one(multiplier);
}

// All the scales come first, so that their long chains of dependent instructions overlap.
template <class A, class Stored = A, int64_t kChannels = kGroupChannels>
void round_row(const float* x, int64_t inputs, const float* factors, const LeftRows& left, int64_t row) {
  const ScaledRow<DType::f32> whole{x, inputs, factors};
  const int64_t full = inputs / kChannels;
  for (int64_t group = 0; group < full; ++group)
    left.scales[group * left.rows + row] = left_scale<A>(whole.part(group * kChannels, kChannels))[0];
  for (int64_t group = 0, slot = row; group * kChannels < inputs; ++group, slot += left.rows) {
    Word* out = left.words + slot * Stored::kGeometry.left_stride();
    if (group < full) {
      store_left<A>(whole.part(group * kChannels, kChannels), splat(1 / left.scales[slot]), out);
    } else {
      const ScaledRow<DType::f32> rest = whole.part(group * kChannels, inputs % kChannels);
      left.scales[slot] = round_left<A>(x + group * kChannels, rest.width, rest.factors, 1, out);
    }
  }
}

// Packs kLanes columns of a strip.
template <DType kType>
void pack_byte_columns(const std::byte* const* rows, int64_t width, const float* factors, Word* strip,
                       WeightSpread* /*spread*/) {
  Ints squares[RotatedUnit::kVectors][kLanes];
  for (int r = 0; r < kLanes; ++r) {
    const RotatedUnit unit(ScaledRow<kType>{rows[r], width, factors}, 0);
    const Floats scale = unit.scale<Side::right>();
    strip[r].real = scale[0];
    for (int v = 0; v < RotatedUnit::kVectors; ++v) squares[v][r] = unit.words<Side::right>(v, 1 / scale);
  }
  for (int v = 0; v < RotatedUnit::kVectors; ++v)
    store_transposed(squares[v], kLanes, strip + (1 + v * kLanes) * kStripColumns);
}

template <class A, DType kType>
void pack_columns(const std::byte* const* rows, int64_t width, const float* factors, Word* strip,
                  WeightSpread* spread) {
  Floats scales = splat(1);
  if constexpr (A::kScalesByPeak) {
    static_assert(A::kValuePeak * A::kValuePeak * kGroupChannels <= A::kRightNorm * A::kRightNorm);
    Ints peaks[kLanes];
    for (int r = 0; r < kLanes; ++r) peaks[r] = ScaledRow<kType>{rows[r], width, factors}.peaks();
    const auto peak = Floats(max_each(peaks));
    scales = value_scale<A>(peak);
    if (spread != nullptr) {
      Floats squares{};
      for (int r = 0; r < kLanes; ++r) squares += ScaledRow<kType>{rows[r], width, factors}.squares();
      spread->peaks += sum_lanes(peak * peak)[0];
      spread->means += sum_lanes(squares)[0] / static_cast<float>(width);
    }
    if constexpr (kType == DType::bf16) {
      // With a power of two, all but the smallest values are exact. That outweighs a scale so much coarser.
      const Floats power = Floats(Ints(scales) & 0x7F800000) * 2;
      scales = power < 1.6F * scales ? power : scales;
    }
  } else if constexpr (kRounds<A>) {
    Floats squares[kLanes];
    for (int r = 0; r < kLanes; ++r) squares[r] = ScaledRow<kType>{rows[r], width, factors}.squares();
    scales = right_scale<A>(sum_each(squares));
  }
  store(strip, scales);
  float inverse_scale[kLanes];
  store(inverse_scale, 1 / scales);

  const int64_t words = A::kGeometry.words(width);
  for (int64_t word = 0; word < words; word += kLanes) {
    Ints square[kLanes];
    FARSPAN_UNROLL
    for (int r = 0; r < kLanes; ++r) {
      square[r] = ScaledRow<kType>{rows[r], width, factors}.template words<A>(word, splat(inverse_scale[r]));
    }
    store_transposed<A>(square, words - word, strip + (1 + word / A::kBundle * A::kStored) * kStripColumns);
  }
}

template <class A, DType kType>
constexpr auto columns_packer() {
  if constexpr (kMultipliesBytes<A>) {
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

// Stores some words of one column, from the start of a bundle.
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
  Floats scale = right_scale<A>(sum_lanes(key.squares()));
  if constexpr (A::kScalesByPeak) scale = larger(value_scale<A>(key.peak()), scale);
  column->real = scale[0];
  for (int64_t word = 0; word < layout.key_words; word += kLanes) {
    store_down<A>(key.words<A>(word, 1 / scale), std::min<int64_t>(kLanes, layout.key_words - word),
                  column + (1 + word / A::kBundle * A::kStored) * kStripColumns);
  }
}

template <>
inline void write_key<Fixed8>(const BlockLayout& /*layout*/, const ScaledRow<DType::f32>& key, Word* column) {
  const Floats scale = rotated_scale<Side::right>(key, RotatedUnit(key, 0));
  column->real = scale[0];
  for (int64_t channel = 0; channel < key.width; channel += kRotatedChannels) {
    const RotatedUnit unit(key, channel);
    for (int v = 0; v < RotatedUnit::kVectors; ++v)
      store_down<Fixed8>(unit.words<Side::right>(v, 1 / scale), kLanes,
                         column + (1 + channel / 4 + v * kLanes) * kStripColumns);
  }
}

template <class A>
void write_value(const BlockLayout& layout, const ScaledRow<DType::f32>& value, Word* block, int64_t row) {
  const Floats peak = value.peak();
  const Floats scale = value_scale<A>(peak);
  block[layout.value_scales + row].real = scale[0];

  const int64_t word = kMultipliesBytes<A> ? row % 8 / 2 : row / A::kDepth;
  Word* line = block + layout.values + word / A::kBundle * A::kStored * kStripColumns;
  for (int64_t channel = 0; channel < layout.value_strips * kStripColumns; channel += kLanes) {
    Word* words = line + channel / kStripColumns * layout.value_strip_size + channel % kStripColumns;
    if constexpr (kMultipliesBytes<A>) {
      const auto shift = static_cast<int>(row % 2 * 16 + row / 8 * 8);
      const Unsigned rounded = Unsigned(A::round(value.at(channel), 1 / scale)) & 0xFFU;
      store(words, (load<Unsigned>(words) & ~(0xFFU << shift)) | rounded << shift);
    } else if constexpr (kRounds<A>) {
      const Ints rounded = A::round(value.at(channel), 1 / scale) & 0xFFFF;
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
