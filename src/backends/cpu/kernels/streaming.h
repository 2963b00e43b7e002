#pragma once

// A tile of attention straight from rows of 16-bit floats, for queries too few to pay for packing it. Rows
// are rounded as gathering.h rounds them, and sums of integers are exact, so the bits are those of a packed
// tile. A core gets lines hardly faster from the third-level cache than from memory. So no pass fetches for a
// later one, and the values are read again while the second-level cache holds them.

constexpr int64_t kVectorBytes = sizeof(Ints);
constexpr int kStreamedTileRows = 4;

// The scores of a batch of keys. `row` counts within the queries of each one's head.
template <DType kType>
struct StreamedScores {
  RowBlock<Fixed16>& row_block;
  int64_t group;
  const HeadBatch& batch;
  const HeadBatch& ahead;
  Floats scales;
  Floats inverse_scales;

  template <int kRows>
  FARSPAN_INLINE void run(int64_t row) const {
    const int64_t stride = row_block.tile.query_stride;
    const int64_t bytes = row_block.tile.layout.key_words * int64_t{sizeof(Word)};
    float factors[kLanes];
    store(factors, inverse_scales);
    Ints products[kRows][kLanes];
#pragma GCC unroll 1
    for (int k = 0; k < kLanes; k += 2) {
      const Word* queries = row_block.tile.queries + (batch.head(k) * group + row) * stride;
      const std::byte* codes[] = {batch.codes[k], batch.codes[k + 1]};
      const std::byte* next[] = {ahead.codes[k], ahead.codes[k + 1]};
      const Floats factor[] = {splat(factors[k]), splat(factors[k + 1])};
      PairSums sums[kRows][2] = {};
#pragma GCC unroll 2
      for (int64_t line = 0; line < bytes; line += kLineBytes) {
        __builtin_prefetch(next[0] + line);
        __builtin_prefetch(next[1] + line);
        FARSPAN_UNROLL
        for (int64_t v = 0; v < kLineBytes / kVectorBytes; ++v) {
          const int64_t at = line + v * kVectorBytes;
          const Ints rounded[] = {ChannelChunk<kType>(codes[0] + at).words(factor[0]),
                                  ChannelChunk<kType>(codes[1] + at).words(factor[1])};
          FARSPAN_UNROLL
          for (int r = 0; r < kRows; ++r) {
            const Ints query = load<Ints>(reinterpret_cast<const std::byte*>(queries + r * stride) + at);
            sums[r][0] = add_pair_products(sums[r][0], rounded[0], query);
            sums[r][1] = add_pair_products(sums[r][1], rounded[1], query);
          }
        }
      }
      FARSPAN_UNROLL
      for (int i = 0; i < 2 * kRows; ++i) products[i / 2][k + i % 2] = total(sums[i / 2][i % 2]);
    }
    FARSPAN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      float scores[kLanes];
      store(scores, to_floats(sum_each(products[r])) * scales);
      FARSPAN_UNROLL
      for (int k = 0; k < kLanes; ++k)
        row_block.scores[batch.head(k) * group + row + r][batch.key(k)] = scores[k];
    }
  }
};

// One head of kKeys values. The sums of each chunk of channels lie as ChannelChunk has them.
template <DType kType>
struct StreamedValues {
  static constexpr int kKeys = 4;
  RowBlock<Fixed16>& row_block;
  const std::byte* const* values;
  int64_t offset;  // bytes from each value's address to this head
  int64_t key;     // the first
  const float* inverse_scales;
  PairSums* sums;  // [rows, value_width / kLanes]

  template <int kRows>
  FARSPAN_INLINE void run(int64_t row) const {
    const int64_t width = row_block.tile.layout.value_width;
    const int64_t stride = width / kLanes;
    PairSums* own = sums + row * stride;
    Floats factors[kKeys];
    Ints weights[kRows][kKeys / 2];
    FARSPAN_UNROLL
    for (int k = 0; k < kKeys; ++k) factors[k] = splat(inverse_scales[k]);
    FARSPAN_UNROLL
    for (int i = 0; i < kRows * kKeys / 2; ++i)
      weights[i % kRows][i / kRows] =
          load<int32_t>(row_block.weights[row + i % kRows] + key / 2 + i / kRows) + Ints{};
    const std::byte* codes[kKeys];
    FARSPAN_UNROLL
    for (int k = 0; k < kKeys; ++k) codes[k] = values[k] + offset;
    const int64_t bytes = width * size_of(kType);
#pragma GCC unroll 1
    for (int64_t line = 0; line < bytes; line += kLineBytes) {
      FARSPAN_UNROLL
      for (int v = 0; v < kLineBytes / kVectorBytes; ++v, own += 2) {
        Ints words[kKeys / 2][2];
        FARSPAN_UNROLL
        for (int k = 0; k < kKeys; k += 2) {
          const ChannelChunk<kType> upper(codes[k] + line + v * kVectorBytes);
          const ChannelChunk<kType> lower(codes[k + 1] + line + v * kVectorBytes);
          words[k / 2][0] =
              pairs_of(Fixed16::round(upper.a, factors[k]), Fixed16::round(lower.a, factors[k + 1]));
          words[k / 2][1] =
              pairs_of(Fixed16::round(upper.b, factors[k]), Fixed16::round(lower.b, factors[k + 1]));
        }
        FARSPAN_UNROLL
        for (int i = 0; i < 2 * kRows; ++i) {
          PairSums sum = own[i / 2 * stride + i % 2];
          FARSPAN_UNROLL
          for (int pair = 0; pair < kKeys / 2; ++pair)
            sum = add_pair_products(sum, weights[i / 2][pair], words[pair][i % 2]);
          own[i / 2 * stride + i % 2] = sum;
        }
      }
    }
  }
};

// This sums in the order of squares_of, for several rows at once.
template <DType kType>
FARSPAN_INLINE Floats key_scales(const HeadBatch& batch, int64_t width) {
  Floats squares[kLanes];
  FARSPAN_UNROLL
  for (int first = 0; first < kLanes; first += kRowStreams) {
    Floats a[kRowStreams] = {};
    Floats b[kRowStreams] = {};
#pragma GCC unroll 2
    for (int64_t at = 0; at < width; at += 2 * kLanes) {
      FARSPAN_UNROLL
      for (int k = 0; k < kRowStreams; ++k) {
        const ChannelChunk<kType> chunk(batch.codes[first + k] + at * size_of(kType));
        a[k] = fused(chunk.a, chunk.a, a[k]);
        b[k] = fused(chunk.b, chunk.b, b[k]);
      }
    }
    FARSPAN_UNROLL
    for (int k = 0; k < kRowStreams; ++k) squares[first + k] = a[k] + b[k];
  }
  return right_scale<Fixed16>(sum_each(squares));
}

template <DType kType>
FARSPAN_INLINE Floats value_scales(const HeadBatch& batch, const HeadBatch& ahead, int64_t width) {
  Shorts codes[kLanes] = {};
  const int64_t bytes = width * size_of(kType);
#pragma GCC unroll 1
  for (int64_t line = 0; line < bytes; line += kLineBytes) {
    FARSPAN_UNROLL
    for (int k = 0; k < kLanes; ++k) {
      __builtin_prefetch(ahead.codes[k] + line);
      FARSPAN_UNROLL
      for (int64_t at = 0; at < kLineBytes; at += kVectorBytes)
        codes[k] = in_register(larger(codes[k], load<Shorts>(batch.codes[k] + line + at) & 0x7FFF));
    }
  }
  Ints peaks[kLanes];
  FARSPAN_UNROLL
  for (int k = 0; k < kLanes; ++k) peaks[k] = peaks_of_codes<kType>(codes[k]);
  return value_scale<Fixed16>(Floats(max_each(peaks)));
}

struct ValueScales {
  alignas(kLineBytes) float scales[kMaxStreamedHeads][kTileKeys];
  alignas(kLineBytes) float inverses[kMaxStreamedHeads][kTileKeys];
};

template <DType kType>
__attribute__((noinline)) void score_rows(RowBlock<Fixed16>& row_block, const StreamedRows& stored,
                                          KeyRange span) {
  const int64_t width = row_block.tile.layout.key_width;
  const int64_t group = row_block.rows / stored.heads;
  HeadWalker walker(span, stored.heads, {stored.keys, stored.key_head_bytes},
                    {stored.values, stored.value_head_bytes});
  // The scales are found a batch early, so that their square roots and divisions overlap the products.
  Floats scales = key_scales<kType>(walker.batch(), width);
  for (int64_t left = walker.batches(); left > 0; --left, walker.advance()) {
    const StreamedScores<kType> product{row_block, group,     walker.batch(), walker.batch(HeadWalker::kLead),
                                        scales,    1 / scales};
    if (left > 1) scales = key_scales<kType>(walker.batch(1), width);
    for_each_row_tile<kStreamedTileRows>(product, 0, group);
  }
}

template <DType kType>
__attribute__((noinline)) void find_scales(const StreamedRows& stored, int64_t width, KeyRange span,
                                           ValueScales& found) {
  HeadWalker walker(span, stored.heads, {stored.values, stored.value_head_bytes},
                    {stored.next_keys, stored.key_head_bytes});
  for (int64_t left = walker.batches(); left > 0; --left, walker.advance()) {
    const HeadBatch& batch = walker.batch();
    const Floats scales = value_scales<kType>(batch, walker.batch(HeadWalker::kLead), width);
    const Floats inverses = 1 / scales;
    FARSPAN_UNROLL
    for (int k = 0; k < kLanes; ++k) {
      found.scales[batch.head(k)][batch.key(k)] = scales[k];
      found.inverses[batch.head(k)][batch.key(k)] = inverses[k];
    }
  }
}

template <DType kType>
__attribute__((noinline)) void sum_rows(RowBlock<Fixed16>& row_block, const StreamedRows& stored,
                                        KeyRange span, const ValueScales& found) {
  constexpr int kKeys = StreamedValues<kType>::kKeys;
  static_assert(kBlockRows % (kRowStreams * kKeys) == 0);
  const SoftmaxRows& state = row_block.tile.state;
  const int64_t group = row_block.rows / stored.heads;
  const int64_t width = row_block.tile.layout.value_width;
  PairSums sums[kMaxStreamedHeads * kMaxStreamedRows * kMaxStreamedWidth / kLanes];
  std::fill_n(sums, row_block.rows * width / kLanes, PairSums{});
  // The rows that were read last come first.
  const int quarter = (span.end - span.begin) / kRowStreams;
  for (int first = span.begin + quarter - kKeys; first >= span.begin; first -= kKeys) {
    for (int key = first; key < span.end; key += quarter) {
      for (int64_t head = 0; head < stored.heads; ++head) {
        const StreamedValues<kType> product{
            row_block, stored.values + key,        head * stored.value_head_bytes,
            key,       found.inverses[head] + key, sums};
        for_each_row_tile<kStreamedTileRows>(product, head * group, (head + 1) * group);
      }
    }
  }

  const PairSums* sum = sums;
  for (int64_t row = 0; row < row_block.rows; ++row) {
    const Floats kept = splat(row_block.kept[row]);
    const Floats added = splat(row_block.added[row]);
    const Floats unit = splat(row_block.unit[row]);
    float* values = state.values + row * state.stride;
    for (int64_t channel = 0; channel < width; channel += 2 * kLanes, sum += 2) {
      const auto [first, second] =
          ChannelChunk<kType>::in_order(to_floats(total(sum[0])), to_floats(total(sum[1])));
      add_values(values + channel, kept, first * unit, added);
      add_values(values + channel + kLanes, kept, second * unit, added);
    }
  }
}

template <DType kType>
void stream_tile_of(const TileAttention& tile, const StreamedRows& stored) {
  RowBlock<Fixed16> row_block(tile);
  row_block.rows = tile.rows;
  if (!find_keys(row_block)) return;
  const KeyRange span = widened(row_block.keys, kBlockRows);
  score_rows<kType>(row_block, stored, span);
  ValueScales found;
  find_scales<kType>(stored, tile.layout.value_width, span, found);
  weigh_keys(row_block, found.scales, tile.rows / stored.heads);
  sum_rows<kType>(row_block, stored, span, found);
}

inline void stream_tile(const TileAttention& tile, const StreamedRows& stored) {
  stored.dtype == DType::bf16 ? stream_tile_of<DType::bf16>(tile, stored)
                              : stream_tile_of<DType::f16>(tile, stored);
}
