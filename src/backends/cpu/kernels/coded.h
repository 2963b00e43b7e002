#pragma once

// Products with quantised weights, which are read where the checkpoint has them. Codes expand to int16 with
// one scale for each group of a row. Few left rows meet them straight away, and many after packing. The
// integer sums are exact and are folded alike, so both ways give the same bits.

// A format is a class W, as in codecs/fp8.h. Its constructor finds the `scales` of one group of kLanes rows,
// and its `expand` gives 2 * kLanes codes of one row as int16.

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

  // Returns a row's codes, with zeros past its end. Each call brings in as much of the next kLanes rows, in
  // their order.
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
void pack_coded(const CodedRows& rows, Word* strips) {
  for (int first = 0; first < kStripColumns; first += kLanes) {
    for (int64_t index = 0; index * W::kChannels < rows.inputs; ++index) {
      CodedGroup<W> group(rows, first, index);
      const int64_t words = ceil_div(group.width, 2);
      Word* out = strips + index * strip_size(W::kChannels / 2) + first;
      store(out, group.weights.scales);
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
void multiply_coded_rows(const CodedRows& rows, int first, const PanelProduct& product, int64_t column) {
  constexpr int64_t kLeftStride = W::kGeometry.left_stride();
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
      totals[t] = fused(to_floats(sum_each(sums[t])),
                        group.weights.scales * product.left.scales[left_row + t], totals[t]);
    }
  }
  for (int t = 0; t < kRows; ++t)
    store_totals(product, product.first_row + t, 1, column, kLanes,
                 reinterpret_cast<const float*>(totals + t));
}

template <class W>
constexpr std::array kCodedProducts{multiply_coded_rows<W, 1>, multiply_coded_rows<W, 2>,
                                    multiply_coded_rows<W, 3>, multiply_coded_rows<W, kMaxCodedRows>};

template <class W>
void multiply_coded(const CodedRows& rows, int64_t strip, const PanelProduct& product) {
  for (int first = 0; first < kStripColumns; first += kLanes) {
    kCodedProducts<W>[product.end_row - product.first_row - 1](rows, first, product,
                                                               strip * kStripColumns + first);
  }
}

// Many rows multiply in the arithmetic E.
template <class W, class E>
constexpr MatrixCodec coded_codec(bool (*has_nan)(std::span<const std::byte>) = nullptr) {
  return {.format = *coded_format(W::kType),
          .name = "int16",
          .geometry = W::kGeometry,
          .group_channels = W::kChannels,
          .round_row = round_row<W, Fixed16, W::kChannels>,
          .multiply_panel = multiply_panel<Fixed16, E>,
          .pack_codes = pack_coded<W>,
          .multiply_codes = multiply_coded<W>,
          .has_nan = has_nan};
}
