#pragma once

// These kernels pack rows from anywhere into blocks. Plain rows of whole vectors are read where they lie, and
// others are widened first. Each row that is read prefetches the one kPrefetchRows on.

struct RowPrefetcher {
  const StoredRows* rows = nullptr;
  int64_t first = 0;
  int64_t bytes = 0;

  RowPrefetcher() = default;
  RowPrefetcher(const StoredRows& of, int64_t block)
      : rows(&of),
        first(block * kBlockRows + kPrefetchRows),
        bytes(of.width * size_of(of.dtype) / values_per_element(of.dtype)) {}

  FARSPAN_INLINE void fetch(int64_t row) const {
    if (bytes == 0) return;
    prefetch_lines(rows->codes[first + row], bytes);
    if (rows->scales != nullptr) __builtin_prefetch(rows->scales[first + row], 0, 2);
  }
};

// The low halves of two vectors' lanes, side by side.
template <int... kHalf>
FARSPAN_INLINE Ints blend_halves(Ints low, Ints high, std::integer_sequence<int, kHalf...> /*halves*/) {
  return Ints(__builtin_shufflevector(Shorts(low), Shorts(high), (kHalf + kHalf % 2 * 2 * kLanes)...));
}
FARSPAN_INLINE Ints pairs_of(Ints low, Ints high) {
  return blend_halves(low, high << 16, std::make_integer_sequence<int, 2 * kLanes>());
}

// 2 * kLanes channels of a row. bfloat16 is cheapest to widen as even and odd channels, and the other formats
// as halves.
template <DType kType>
struct ChannelChunk {
  static constexpr bool kByParity = kType == DType::bf16;
  Floats a;
  Floats b;

  FARSPAN_INLINE explicit ChannelChunk(const std::byte* codes)
      : a(kByParity ? Floats(load<Ints>(codes) << 16) : load_as<kType>(codes)),
        b(kByParity ? Floats(load<Ints>(codes) & -0x10000)
                    : load_as<kType>(codes + kLanes * size_of(kType))) {}

  FARSPAN_INLINE Ints words(Floats inverse_scale) const {
    const Ints first = Fixed16::round(a, inverse_scale);
    const Ints second = Fixed16::round(b, inverse_scale);
    return kByParity ? pairs_of(first, second) : low_halves(first, second);
  }

  // Results that lie as `a` and `b` do, as two halves.
  struct InOrder {
    Floats first;
    Floats second;
  };
  static FARSPAN_INLINE InOrder in_order(Floats a, Floats b) {
    if constexpr (kByParity) return {zip<0>(a, b, kLaneIndices), zip<kLanes / 2>(a, b, kLaneIndices)};
    return {a, b};
  }
};

// Lane sums of a row's squares.
template <DType kType>
FARSPAN_INLINE Floats squares_of(const std::byte* row, int64_t width) {
  Floats a{};
  Floats b{};
#pragma GCC unroll 4
  for (int64_t at = 0; at < width; at += 2 * kLanes) {
    const ChannelChunk<kType> chunk(row + at * size_of(kType));
    a = fused(chunk.a, chunk.a, a);
    b = fused(chunk.b, chunk.b, b);
  }
  return a + b;
}

// Widens the magnitudes of 16-bit floats, and keeps the larger of each two.
template <DType kType>
FARSPAN_INLINE Ints peaks_of_codes(Shorts magnitudes) {
  const ChannelChunk<kType> chunk(reinterpret_cast<const std::byte*>(&magnitudes));
  return larger(Ints(chunk.a), Ints(chunk.b));
}

// Lanes whose largest is the row's largest magnitude. As integers, NaNs are larger than all else.
template <DType kType>
FARSPAN_INLINE Ints peaks_of(const std::byte* row, int64_t width) {
  Ints peaks{};
  int64_t at = 0;
  if constexpr (kType != DType::f32) {
    Shorts codes{};
    for (; at + 2 * kLanes <= width; at += 2 * kLanes)
      codes = larger(codes, load<Shorts>(row + 2 * at) & 0x7FFF);
    peaks = peaks_of_codes<kType>(codes);
  }
  for (; at < width; at += kLanes)
    peaks = larger(peaks, Ints(magnitude(load_as<kType>(row + at * size_of(kType)))));
  return peaks;
}

// Rows hold `width` channels, then zeros up to a whole number of vectors of words.
template <class A, DType kType>
void gather_keys(const std::byte* const* rows, int64_t width, const RowPrefetcher& ahead, Word* strip) {
  constexpr int64_t kBytes = size_of(kType);
  const int64_t words = ceil_div(width, A::kDepth);
  for (int column = 0; column < kStripColumns; column += kLanes, rows += kLanes, strip += kLanes) {
    Floats squares[kLanes];
    for (int r = 0; r < kLanes; ++r) {
      if (r % 2 == 0) ahead.fetch(column + r / 2);
      squares[r] = kRounds<A> ? squares_of<kType>(rows[r], width) : Floats{};
    }
    const Floats scales = right_scale<A>(sum_each(squares));
    store(strip, scales);
    float inverse_scale[kLanes];
    store(inverse_scale, 1 / scales);

    int fetched = kLanes / 2;
    for (int64_t word = 0; word < words; word += kLanes) {
      for (; fetched * words < (words + std::min(word + kLanes, words)) * (kLanes / 2); ++fetched)
        ahead.fetch(column + fetched);
      Ints square[kLanes];
      FARSPAN_UNROLL
      for (int r = 0; r < kLanes; ++r) {
        const std::byte* codes = rows[r] + word * A::kDepth * kBytes;
        if constexpr (kRounds<A>) {
          square[r] = ChannelChunk<kType>(codes).words(splat(inverse_scale[r]));
        } else {
          square[r] = Ints(load_as<kType>(codes));
        }
      }
      store_transposed(square, words - word, strip + (1 + word) * kStripColumns);
    }
  }
}

// Rows hold `width` channels, then finite values up to a whole strip.
template <class A, DType kType>
void gather_values(const std::byte* const* rows, const BlockLayout& layout, const RowPrefetcher& ahead,
                   Word* block) {
  constexpr int64_t kBytes = size_of(kType);
  constexpr int64_t kStripSize = kBlockRows / A::kDepth * kStripColumns;
  const int64_t width = layout.value_strips * kStripColumns;
  Word* values = block + layout.values;
  Word* scales = block + layout.value_scales;
  for (int first = 0; first < kBlockRows; first += kLanes) {
    Ints peaks[kLanes];
    for (int r = 0; r < kLanes; ++r) {
      if (r % 2 == 0) ahead.fetch(first + r / 2);
      peaks[r] = peaks_of<kType>(rows[first + r], width);
    }
    const Floats scale = value_scale<A>(Floats(max_each(peaks)));
    store(scales + first, scale);
    float inverse_scale[kLanes];
    store(inverse_scale, 1 / scale);

    for (int r = 0; r < kLanes; r += A::kDepth) {
      if (r % 2 == 0) ahead.fetch(first + (kLanes + r) / 2);
      const std::byte* upper = rows[first + r];
      const std::byte* lower = rows[first + r + A::kDepth - 1];
      const Floats upper_factor = splat(inverse_scale[r]);
      const Floats lower_factor = splat(inverse_scale[r + A::kDepth - 1]);
      Word* line = values + (first + r) / A::kDepth * kStripColumns;
      for (int64_t at = 0; at < width; at += kStripColumns, line += kStripSize) {
        FARSPAN_UNROLL
        for (int lane = 0; lane < kStripColumns; lane += kLanes) {
          const Floats x = load_as<kType>(upper + (at + lane) * kBytes);
          if constexpr (kRounds<A>) {
            const Floats y = load_as<kType>(lower + (at + lane) * kBytes);
            store(line + lane, pairs_of(A::round(x, upper_factor), A::round(y, lower_factor)));
          } else {
            store(line + lane, upper_factor == 1 ? x : Floats{});
          }
        }
      }
    }
  }
}

// Calls body.template operator()<dtype>() if `rows` need no widening.
template <class Body>
FARSPAN_INLINE bool read_in_place(const StoredRows& rows, const Body& body) {
  if (rows.scales != nullptr || rows.width % kPadding != 0 || !is_float(rows.dtype)) return false;
  if (rows.dtype == DType::bf16) body.template run<DType::bf16>();
  if (rows.dtype == DType::f16) body.template run<DType::f16>();
  if (rows.dtype == DType::f32) body.template run<DType::f32>();
  return true;
}

template <class A>
struct BlockGatherer {
  const BlockPacking& packing;
  int64_t index;
  Word* block;
  const std::byte* widened[kBlockRows];

  float* widened_row(int64_t r) const { return packing.widened + r * widened_stride(packing.layout); }
  static FARSPAN_INLINE void pad(float* row, int64_t width) {
    if (width % kPadding != 0) std::fill(row + width, row + round_up(width, kPadding), 0.0F);
  }

  void widen_rows(const StoredRows& rows, int64_t offset, const RowPrefetcher& ahead) const {
    for (int64_t r = 0; r < kBlockRows; ++r) {
      ahead.fetch(r);
      widen_row(rows, index * kBlockRows + r, widened_row(r) + offset);
      pad(widened_row(r), offset + rows.width);
    }
  }

  struct Keys {
    const BlockGatherer& self;
    template <DType kType>
    void run() const {
      const StoredRows& rows = self.packing.key;
      gather_keys<A, kType>(rows.codes + self.index * kBlockRows, rows.width, {rows, self.index}, self.block);
    }
  };
  struct Values {
    const BlockGatherer& self;
    const StoredRows& rows;
    RowPrefetcher ahead;
    template <DType kType>
    void run() const {
      gather_values<A, kType>(rows.codes + self.index * kBlockRows, self.packing.layout, ahead, self.block);
    }
  };

  void run() const {
    const BlockLayout& layout = packing.layout;
    const bool own_values = packing.value.width > 0;
    const bool plain_keys =
        packing.key_rope.width == 0 && (own_values || layout.value_width % kStripColumns == 0);
    if (plain_keys && read_in_place(packing.key, Keys{*this})) {
      if (!own_values && layout.value_width > 0) read_in_place(packing.key, Values{*this, packing.key, {}});
    } else {
      // Widening is the shortest pass, so it prefetches only the short RoPE channels.
      widen_rows(packing.key, 0, {packing.key_rope, index});
      if (packing.key_rope.width > 0) widen_rows(packing.key_rope, packing.key.width, {});
      if (!own_values && layout.value_width > 0) gather_values<A, DType::f32>(widened, layout, {}, block);
      gather_keys<A, DType::f32>(widened, layout.key_width, {packing.key, index}, block);
    }
    if (own_values && !read_in_place(packing.value, Values{*this, packing.value, {packing.value, index}})) {
      widen_rows(packing.value, 0, {});
      gather_values<A, DType::f32>(widened, layout, {packing.value, index}, block);
    }
  }
};

template <class A>
void pack_blocks(const BlockPacking& packing) {
  BlockGatherer<A> gatherer{packing, 0, packing.out, {}};
  for (int64_t r = 0; r < kBlockRows; ++r)
    gatherer.widened[r] = reinterpret_cast<const std::byte*>(gatherer.widened_row(r));
  for (; gatherer.index < packing.blocks; ++gatherer.index, gatherer.block += packing.layout.size)
    gatherer.run();
}
