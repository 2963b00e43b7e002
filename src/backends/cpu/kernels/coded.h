#pragma once

// Products with quantised weights, which are read where the checkpoint has them. Codes expand to int16 with
// one step for each group of a row. Few left rows meet them straight away, and many after packing. The
// integer sums are exact and are folded alike, so both ways give the same bits.

// A code times 16. No norm is taken of a group, so the left norm allows for the largest code throughout.
struct E4m3Weights : Fixed16 {
  static constexpr DType kType = DType::e4m3;
  static constexpr int kChannels = kE4m3Tile;
  static constexpr float kLeftNorm = 24700;

  Floats steps;

  FARSPAN_INLINE E4m3Weights(const std::byte* const* scales, DType dtype, int64_t group, int64_t /*width*/) {
    const auto step_of = [&](int row) {
      float scale = 0;
      widen(scales[row] + group * size_of(dtype), dtype, 1, &scale);
      return scale / 16;
    };
    float lanes[kLanes] = {step_of(0)};
    steps = lanes[0] - Floats{};
    if (scales[0] == scales[kLanes - 1]) return;
    for (int r = 1; r < kLanes; ++r) lanes[r] = step_of(r);
    steps = load(lanes);
  }

  FARSPAN_INLINE Ints expand(int /*row*/, const std::byte* codes, int vector) const {
    return expand_e4m3(codes + vector * 2 * kLanes);
  }
};

// A code times 256, halved as often as its scale lies below the largest of the group.
struct E2m1Weights : Fixed16 {
  static constexpr DType kType = DType::e2m1x2;
  static constexpr int kChannels = kGroupChannels;
  static constexpr int kScales = kChannels / kE2m1Columns;

  Floats steps;
  alignas(kLineBytes) uint8_t halvings[2][kLanes][4];

  FARSPAN_INLINE E2m1Weights(const std::byte* const* scales, DType /*dtype*/, int64_t group, int64_t width) {
    using Bytes = uint8_t __attribute__((vector_size(sizeof(Ints))));
    FARSPAN_UNROLL
    for (int r = 0; r < kLanes; ++r) {
      uint64_t exponents = 0;
      if (width == kChannels) [[likely]] {
        exponents = load<uint64_t>(scales[r] + group * kScales);
      } else {
        exponents = few_bytes(scales[r] + group * kScales, ceil_div(width, kE2m1Columns));
      }
      store(halvings[0][r], static_cast<uint32_t>(exponents));
      store(halvings[1][r], static_cast<uint32_t>(exponents >> 32));
    }
    Bytes peak = larger(load<Bytes>(halvings[0]), load<Bytes>(halvings[1]));
    peak = larger(peak, Bytes(Ints(peak) >> 16));
    const Ints exponent = Ints(larger(peak, Bytes(Ints(peak) >> 8))) & 0xFF;
    steps = Floats(exponent << 23) * 0x1p-8F;
    const Ints twice = exponent | exponent << 8;
    for (auto& half : halvings) {
      const Bytes below = Bytes(twice | twice << 16) - load<Bytes>(half);
      store(half, below < kMaxHalvings ? below : kMaxHalvings + Bytes{});
    }
  }

  static __attribute__((noinline)) uint64_t few_bytes(const std::byte* bytes, int64_t count) {
    uint64_t word = 0;
    std::memcpy(&word, bytes, count);
    return word;
  }

  FARSPAN_INLINE Ints expand(int row, const std::byte* codes, int vector) const {
    const int scale = vector * 2 * kLanes / kE2m1Columns;
    return expand_e2m1(codes + vector * kLanes, halvings[scale / 4][row][scale % 4]);
  }
};

// One group of kLanes rows.
template <class W>
struct CodedGroup {
  static constexpr int kVectors = W::kChannels / 2 / kLanes;
  static constexpr int64_t kBytes = W::kChannels / values_per_element(W::kType);

  const std::byte* const* rows;
  int64_t offset;
  int64_t width;
  W weights;
  uintptr_t ahead;
  std::byte padded[kBytes];

  FARSPAN_INLINE CodedGroup(const CodedRows& of, int first_row, int64_t group)
      : rows(of.codes + first_row),
        offset(group * kBytes),
        width(std::min<int64_t>(W::kChannels, of.inputs - group * W::kChannels)),
        weights(of.scales + first_row, of.scale_dtype, group, width),
        ahead(reinterpret_cast<uintptr_t>(rows[0]) + kLanes * (of.row_stride + offset)) {}

  // With zeros past the row's end. Each call brings in as much of the next kLanes rows, in their order.
  FARSPAN_INLINE const std::byte* codes(int row) {
    FARSPAN_UNROLL
    for (int line = 0; line < kBytes / kLineBytes; ++line, ahead += kLineBytes) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
    }
    return width == W::kChannels ? rows[row] + offset : padded_codes(row);
  }

  __attribute__((noinline)) const std::byte* padded_codes(int row) {
    std::memset(padded, 0, kBytes);
    std::memcpy(padded, rows[row] + offset, width / values_per_element(W::kType));
    return padded;
  }
};

template <class W>
void pack_coded_as(const CodedRows& rows, Word* strips) {
  for (int first = 0; first < kStripColumns; first += kLanes) {
    for (int64_t index = 0; index * W::kChannels < rows.inputs; ++index) {
      CodedGroup<W> group(rows, first, index);
      const int64_t words = ceil_div(group.width, 2);
      Word* out = strips + index * strip_size(W::kChannels / 2) + first;
      store(out, group.weights.steps);
      Ints squares[group.kVectors][kLanes];
      for (int r = 0; r < kLanes; ++r) {
        const std::byte* codes = group.codes(r);
        FARSPAN_UNROLL
        for (int v = 0; v < group.kVectors; ++v) squares[v][r] = group.weights.expand(r, codes, v);
      }
      for (int64_t word = 0; word < words; word += kLanes) {
        Ints square[kLanes];
        FARSPAN_UNROLL
        for (int r = 0; r < kLanes; ++r) square[r] = squares[word / kLanes][r];
        store_transposed(square, words - word, out + (1 + word) * kStripColumns);
      }
    }
  }
}

// kRows left rows times kLanes rows of weights, which are the product's columns from `column` on.
template <class W, int kRows>
void multiply_coded_as(const CodedRows& rows, int first, const PanelProduct& product, int64_t column) {
  constexpr int64_t kLeftStride = kGroupChannels / 2;
  Floats totals[kRows] = {};
  for (int64_t index = 0; index * W::kChannels < rows.inputs; ++index) {
    CodedGroup<W> group(rows, first, index);
    const int64_t left_row = index * product.left.rows + product.first_row;
    const Word* left = product.left.words + left_row * kLeftStride;
    Ints sums[kRows][kLanes];
    for (int r = 0; r < kLanes; ++r) {
      const std::byte* codes = group.codes(r);
      PairSums lanes[kRows] = {};
      FARSPAN_UNROLL
      for (int v = 0; v < group.kVectors; ++v) {
        const Ints right = group.weights.expand(r, codes, v);
        FARSPAN_UNROLL
        for (int t = 0; t < kRows; ++t) {
          lanes[t] = add_pair_products(lanes[t], load<Ints>(left + t * kLeftStride + v * kLanes), right);
        }
      }
      FARSPAN_UNROLL
      for (int t = 0; t < kRows; ++t) sums[t][r] = total(lanes[t]);
    }
    for (int t = 0; t < kRows; ++t) {
      totals[t] = fused(to_floats(sum_each(sums[t])), group.weights.steps * product.left.steps[left_row + t],
                        totals[t]);
    }
  }
  for (int t = 0; t < kRows; ++t)
    store_totals(product, product.first_row + t, 1, column, kLanes,
                 reinterpret_cast<const float*>(totals + t));
}

inline void pack_coded(const CodedRows& rows, Word* strips) {
  (rows.dtype == DType::e4m3 ? pack_coded_as<E4m3Weights> : pack_coded_as<E2m1Weights>)(rows, strips);
}

template <class W>
constexpr std::array kCodedProducts{multiply_coded_as<W, 1>, multiply_coded_as<W, 2>, multiply_coded_as<W, 3>,
                                    multiply_coded_as<W, kMaxCodedRows>};

inline void multiply_coded(const CodedRows& rows, int64_t strip, const PanelProduct& product) {
  const auto& by_rows = rows.dtype == DType::e4m3 ? kCodedProducts<E4m3Weights> : kCodedProducts<E2m1Weights>;
  for (int first = 0; first < kStripColumns; first += kLanes) {
    by_rows[product.end_row - product.first_row - 1](rows, first, product, strip * kStripColumns + first);
  }
}
