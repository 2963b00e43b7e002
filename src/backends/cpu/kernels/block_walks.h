#pragma once

// Two orders in which a few left rows may go through a panel of blocks. A step gives each lane one row of
// weights. Meanwhile kWalkStreams streams are prefetched, which begin at `ahead` and lie `spread` apart.

// On Ice Lake, 4 read a tenth slower, and more than 9 are no faster.
constexpr int kWalkStreams = 8;

// The lanes take neighbouring rows, and the streams bring in the next window of rows.
template <int kSliceBytes>
struct WalkByWindows {
  // The processor helps only with long streams, so a window takes up to so much.
  static constexpr int64_t kMaxWindowBytes = 100'000;

  const BlockRows& weights;
  const PanelProduct& product;
  int64_t lane_stride = weights.stride;
  int64_t window = kPanelColumns;
  const std::byte* ahead = nullptr;
  int64_t spread = 0;

  FARSPAN_INLINE WalkByWindows(const BlockRows& of, const PanelProduct& whole) : weights(of), product(whole) {
    while (window > kLanes && window * lane_stride > kMaxWindowBytes) window /= 2;
    spread = window * lane_stride / kWalkStreams;
  }

  // Returns the row of the first lane.
  FARSPAN_INLINE const std::byte* begin_step(int64_t step) {
    const int64_t done = step * kLanes & (window - 1);
    const int64_t next = step * kLanes - done + window;
    ahead = next < product.columns ? weights.first + next * lane_stride : product.next;
    ahead += done * lane_stride / kWalkStreams;
    return weights.first + step * kLanes * lane_stride;
  }
  FARSPAN_INLINE void end_slice() { ahead += kLanes * kSliceBytes / kWalkStreams; }
  static FARSPAN_INLINE void keep(int64_t step, Floats totals, Floats* all) { all[step] = totals; }
};

// Each lane takes a run of rows, one after the other, and so is a stream itself. It is prefetched only a
// little ahead, so that no line leaves the first-level cache before it is used.
template <int kSliceBytes>
struct WalkByLanes {
  static constexpr int kSlicesAhead = ceil_div(256, kSliceBytes);  // At 800 bytes the gain is gone.

  const BlockRows& weights;
  const PanelProduct& product;
  int64_t steps = ceil_div(product.columns, kLanes);
  int64_t lane_stride = steps * weights.stride;
  int64_t spread = lane_stride;
  const std::byte* ahead = weights.first;
  const std::byte* ahead_row = ahead;
  int64_t columns_left = product.inputs;  // These follow `ahead` in its row.
  int64_t rows_left = steps;

  FARSPAN_INLINE WalkByLanes(const BlockRows& of, const PanelProduct& whole) : weights(of), product(whole) {
    for (int slice = 0; slice < kSlicesAhead; ++slice) end_slice();
  }

  FARSPAN_INLINE const std::byte* begin_step(int64_t step) const {
    return weights.first + step * weights.stride;
  }
  FARSPAN_INLINE void end_slice() {
    ahead += kSliceBytes;
    columns_left -= kSliceColumns;
    if (columns_left > 0) [[likely]]
      return;
    ahead = ahead_row = --rows_left == 0 ? product.next : ahead_row + weights.stride;
    columns_left = product.inputs;
  }
  FARSPAN_INLINE void keep(int64_t step, Floats totals, Floats* all) const {
    for (int lane = 0; lane < kLanes; ++lane)
      reinterpret_cast<float*>(all)[lane * steps + step] = totals[lane];
  }
};

// On Zen 3, lanes as streams read about a quarter faster than windows. Other widths would have too many
// streams or too few.
template <int kSliceBytes>
using BlockWalk =
    std::conditional_t<kLanes == kWalkStreams, WalkByLanes<kSliceBytes>, WalkByWindows<kSliceBytes>>;
