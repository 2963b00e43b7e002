#pragma once

// Products with quantised weights, which are read where the checkpoint has them. Codes stand for int16, with
// one scale for each group of a row. Few left rows meet them straight away, and many after packing. The
// integer sums are exact and are folded alike, so both ways give the same bits.

// A format is a class W, as in codecs/fp8.h. An object holds the scales of a run of groups of kCodedRows
// rows:
//   read(rows, stored, group)                takes those of the run that begins with `group`
//   scales(group)                            has one for each row, in the first lanes
//   is_irregular(group)                      says whether the codes need mend(group, row, codes), on a copy
//   expand(group, row, codes, vector, out)   gives one vector of a row's codes as W::kParts vectors of int16
//   multiply(group, row, codes, left, sums)  multiplies a row with some left rows
// W::Left is one group of a left row, made from its int16 in the form that `multiply` reads.

// So many rows of weights are read side by side.
constexpr int kCodedRows = 4;
constexpr int64_t kRunGroups = 32;
constexpr int64_t in_run(int64_t group) { return group & (kRunGroups - 1); }

// Each 16 bytes of codes expand to four lanes of each part. Returns which word of its group a lane has, if
// the parts of all vectors are counted through.
template <class W>
constexpr int expanded_word(int part, int lane) {
  return part / W::kParts * W::kParts * kLanes + (lane / 4 * W::kParts + part % W::kParts) * 4 + lane % 4;
}

template <class W>
constexpr int64_t kCodedBytes = W::kChannels / values_per_element(W::kType);
template <class W>
constexpr int kCodedVectors = kCodedBytes<W> / sizeof(Ints);

// The codes of one group: in place, or else mended copies with zeros past the rows' ends.
template <class W>
struct GroupCodes {
  using Copies = std::byte[kCodedRows][kCodedBytes<W>];
  const std::byte* rows[kCodedRows];

  FARSPAN_INLINE GroupCodes(const W& weights, const std::byte* const* stored, int64_t group, int64_t inputs,
                            Copies& copies) {
    FARSPAN_UNROLL
    for (int r = 0; r < kCodedRows; ++r) rows[r] = stored[r] + group * kCodedBytes<W>;
    if ((group + 1) * W::kChannels > inputs || weights.is_irregular(group)) [[unlikely]] {
      copy(weights, stored, group, inputs, copies);
      FARSPAN_UNROLL
      for (int r = 0; r < kCodedRows; ++r) rows[r] = copies[r];
    }
  }

  static __attribute__((noinline)) void copy(const W& weights, const std::byte* const* stored, int64_t group,
                                             int64_t inputs, Copies& copies) {
    const int64_t width = std::min<int64_t>(W::kChannels, inputs - group * W::kChannels);
    std::memset(copies, 0, sizeof copies);
    for (int r = 0; r < kCodedRows; ++r) {
      std::memcpy(copies[r], stored[r] + group * kCodedBytes<W>, width / values_per_element(W::kType));
      weights.mend(group, r, copies[r]);
    }
  }
};

// Brings in as much as one row of a group has.
template <class W>
FARSPAN_INLINE void prefetch_codes(uintptr_t& ahead) {
  FARSPAN_UNROLL
  for (int line = 0; line < kCodedBytes<W> / kLineBytes; ++line, ahead += kLineBytes)
    __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
}

// Packs a run of kLanes rows, from `first` on.
template <class W>
void pack_coded_run(const CodedRows& rows, int64_t first, int64_t run, uintptr_t& ahead, Word* strips) {
  W weights[kLanes / kCodedRows];
  for (int r = 0; r < kLanes; r += kCodedRows)
    weights[r / kCodedRows].read(rows, rows.scales + first + r, run);
  const int64_t end = std::min(run + kRunGroups, ceil_div(rows.inputs, W::kChannels));
  for (int64_t group = run; group < end; ++group) {
    Word* out = strips + group * strip_size(W::kChannels / 2);
    Ints parts[kCodedVectors<W>][kLanes][W::kParts];
    for (int r = 0; r < kLanes; r += kCodedRows) {
      const W& own = weights[r / kCodedRows];
      const Floats scales = own.scales(group);
      std::memcpy(out + r, &scales, kCodedRows * sizeof(float));
      typename GroupCodes<W>::Copies copies;
      const GroupCodes<W> codes(own, rows.codes + first + r, group, rows.inputs, copies);
      for (int i = 0; i < kCodedRows; ++i) {
        prefetch_codes<W>(ahead);
        FARSPAN_UNROLL
        for (int v = 0; v < kCodedVectors<W>; ++v) own.expand(group, i, codes.rows[i], v, parts[v][r + i]);
      }
    }
    const int64_t words = ceil_div(rows.inputs - group * W::kChannels, 2);
    for (int i = 0; i < kCodedVectors<W> * W::kParts; ++i) {
      Ints square[kLanes];
      FARSPAN_UNROLL
      for (int r = 0; r < kLanes; ++r) square[r] = parts[i / W::kParts][r][i % W::kParts];
      transpose(square);
      FARSPAN_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) {
        const int word = expanded_word<W>(i, lane);
        if (word < words) store(out + (1 + word) * kStripColumns, square[lane]);
      }
    }
  }
}

// Packs the strip that begins at `column`, while the next rows arrive in their order.
template <class W>
void pack_coded(const CodedRows& rows, int64_t column, Word* strips) {
  for (int lane = 0; lane < kStripColumns; lane += kLanes) {
    uintptr_t ahead = reinterpret_cast<uintptr_t>(rows.codes[column + lane]) + kLanes * rows.row_stride;
    for (int64_t run = 0; run * W::kChannels < rows.inputs; run += kRunGroups)
      pack_coded_run<W>(rows, column + lane, run, ahead, strips + lane);
  }
}

// Rounds as round_row does, for few rows.
template <class W>
void round_for_codes(const float* x, int64_t inputs, const float* /*factors*/, const LeftRows& left,
                     int64_t row) {
  for (int64_t channel = 0, slot = row; channel < inputs; channel += W::kChannels, slot += left.rows) {
    Word words[W::kChannels / 2] = {};
    left.scales[slot] =
        round_left<W>(x + channel, std::min<int64_t>(W::kChannels, inputs - channel), nullptr, 1, words);
    reinterpret_cast<typename W::Left*>(left.words)[slot].set(words);
  }
}

// A group is folded in only after the next has begun, since that takes a long chain of dependent
// instructions.
template <int kRows>
struct CodedTotals {
  Floats values[kRows] = {};
  Ints sums[kRows][kCodedRows] = {};
  Floats scales[kRows] = {};

  FARSPAN_INLINE void fold() {
    FARSPAN_UNROLL
    for (int t = 0; t < kRows; ++t)
      values[t] = in_register(fused(to_floats(sum_four(sums[t])), scales[t], values[t]));
  }
};

// The rows of one step through a product's columns. Each is followed by its neighbour in the next step, and
// so is part of a long stream. In the small pages of a mapped file, one stream is up to a fifth slower.
template <class W>
struct CodedStep {
  static constexpr int64_t kDistance = 1024;

  const std::byte* codes[kCodedRows];
  const std::byte* scales[kCodedRows];
  int64_t row_bytes;
  int64_t gap;  // from a row's end to where its stream goes on, which after the last step is the next product

  FARSPAN_INLINE CodedStep(const CodedRows& rows, int64_t step, int64_t steps)
      : row_bytes(rows.inputs / values_per_element(W::kType)),
        gap((step + 1 < steps ? 1 : kCodedRows * steps - step) * rows.row_stride - row_bytes) {
    FARSPAN_UNROLL
    for (int r = 0; r < kCodedRows; ++r) {
      codes[r] = rows.codes[r * steps + step];
      scales[r] = rows.scales[r * steps + step];
    }
  }

  FARSPAN_INLINE void prefetch(int row, int64_t group) const {
    const int64_t offset = group * kCodedBytes<W> + kDistance;
    uintptr_t ahead = reinterpret_cast<uintptr_t>(codes[row]) + offset + (offset < row_bytes ? 0 : gap);
    prefetch_codes<W>(ahead);
  }
};

template <class W, int kRows>
FARSPAN_INLINE void multiply_coded_step(const CodedRows& rows, const CodedStep<W>& step,
                                        const PanelProduct& product, W& weights, CodedTotals<kRows>& totals) {
  const int64_t inputs = rows.inputs;
  const int64_t groups = ceil_div(inputs, W::kChannels);
  const LeftRows all = product.left;
  typename GroupCodes<W>::Copies copies;
  for (int64_t group = 0, slot = product.first_row; group < groups;) {
    weights.read(rows, step.scales, group);
    for (const int64_t end = std::min(group + kRunGroups, groups); group < end; ++group, slot += all.rows) {
      const GroupCodes<W> codes(weights, step.codes, group, inputs, copies);
      const auto* left = reinterpret_cast<const typename W::Left*>(all.words) + slot;
      FARSPAN_UNROLL
      for (int r = 0; r < kCodedRows; ++r) {
        step.prefetch(r, group);
        PairSums lanes[kRows] = {};
        asm volatile("" : "+r"(left));  // or GCC copies the left rows to the stack
        weights.multiply(group, r, codes.rows[r], left, lanes);
        if (r == 0) totals.fold();
        FARSPAN_UNROLL
        for (int t = 0; t < kRows; ++t) totals.sums[t][r] = in_register(total(lanes[t]));
      }
      const Floats scale = weights.scales(group);
      FARSPAN_UNROLL
      for (int t = 0; t < kRows; ++t) totals.scales[t] = scale * all.scales[slot + t];
    }
  }
  totals.fold();
}

template <class W, int kRows>
void multiply_coded_rows(const CodedRows& rows, const PanelProduct& product) {
  const int64_t steps = ceil_div(product.columns, kCodedRows);
  float results[kRows][kPanelColumns] = {};
  W weights;
  for (int64_t step = 0; step < steps; ++step) {
    CodedTotals<kRows> totals;
    multiply_coded_step(rows, CodedStep<W>(rows, step, steps), product, weights, totals);
    FARSPAN_UNROLL
    for (int i = 0; i < kRows * kCodedRows; ++i)
      results[i / kCodedRows][i % kCodedRows * steps + step] = totals.values[i / kCodedRows][i % kCodedRows];
  }
  store_totals(product, product.first_row, kRows, 0, kPanelColumns, results[0]);
}

template <class W>
void multiply_coded(const CodedRows& rows, const PanelProduct& product) {
  constexpr std::array kByRows{multiply_coded_rows<W, 1>, multiply_coded_rows<W, 2>,
                               multiply_coded_rows<W, 3>, multiply_coded_rows<W, kMaxCodedRows>};
  kByRows[product.end_row - product.first_row - 1](rows, product);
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
          .round_for_codes = round_for_codes<W>,
          .coded_left_stride = sizeof(typename W::Left) / sizeof(Word),
          .multiply_codes = multiply_coded<W>,
          .has_nan = has_nan};
}
