#pragma once

// The shared memory of Hopper's kernel for many query rows on packed pages, and how its warps take turns on
// it.

#include "backends/cuda/attention/attention_work.h"
#include "backends/cuda/device/hopper.h"

namespace farspan::cuda {

// One warp's place in a ring of buffers, each with an mbarrier for "full" and one for "empty". A warp fills
// them all, or reads them all.
template <int kStart, int kBytes, int kStages, int kBarriers>
class Stages {
 public:
  static constexpr int kEnd = kStart + kStages * kBytes;
  static constexpr int kBarriersEnd = kBarriers + 16 * kStages;

  FARSPAN_DEVICE static void init(int reading_warps) {
    FARSPAN_UNROLL
    for (int stage = 0; stage < kStages; ++stage) {
      init_barrier(kBarriers + 16 * stage, 1);
      init_barrier(kBarriers + 16 * stage + 8, reading_warps);
    }
  }

  FARSPAN_DEVICE int buffer() const { return kStart + stage_ * kBytes; }
  FARSPAN_DEVICE SharedMatrix matrix(int panel_bytes) const {
    return shared_matrix(kStart, panel_bytes).plus(stage_ * kBytes);
  }
  FARSPAN_DEVICE int full() const { return kBarriers + 16 * stage_; }
  FARSPAN_DEVICE void wait_until_full() const { wait_for_phase(full(), parity_); }
  FARSPAN_DEVICE void wait_until_empty() const { wait_for_phase(full() + 8, parity_ ^ 1); }
  FARSPAN_DEVICE void release() {
    if (lane_index() == 0) arrive(full() + 8);
    advance();
  }
  FARSPAN_DEVICE void advance() {
    stage_ = stage_ == kStages - 1 ? 0 : stage_ + 1;
    parity_ ^= stage_ == 0;
  }

 private:
  int stage_ = 0;
  int parity_ = 0;
};

// A warpgroup that copies, and two that each multiply 64 query rows.
template <int kWidth_>
struct PrefillBlock {
  static constexpr int kWidth = kWidth_;
  static constexpr int kRows = 128;
  static constexpr int kMultipliers = 2 * kWarpgroup;
  static constexpr int kTileKeys = kHopperTileKeys<kWidth>;
  static constexpr int kPanels = kWidth / kPanelWidth;
  static constexpr int kPanelBytes = kTileKeys * kPanelRowBytes;
  static constexpr int kTileBytes = kPanels * kPanelBytes;
  // The widest rows leave no room for either.
  static constexpr bool kQueriesInRegisters = kWidth <= 128;
  static constexpr bool kFoldsInShared = kWidth <= 128;

  static constexpr int kQueries = 0;  // offset of the queries: panels of 64 rows for each warpgroup
  static constexpr int kFolded =
      kQueriesInRegisters ? 0 : 2 * kRows * kWidth;  // the values of earlier segments
  static constexpr int kTiles = kFolded + (kFoldsInShared ? 4 * kRows * kWidth : 0);
  static constexpr int kKeyStages = kQueriesInRegisters ? 3 : 2;
  static constexpr int kValueStages = kWidth <= 64 ? 3 : 2;
  static constexpr int kSmallThings = kTiles + (kKeyStages + kValueStages) * kTileBytes;

  using Keys = Stages<kTiles, kTileBytes, kKeyStages, kSmallThings + 64>;
  using Values = Stages<Keys::kEnd, kTileBytes, kValueStages, Keys::kBarriersEnd>;
  using Works = Stages<kSmallThings, 32, 2, Values::kBarriersEnd>;
  static constexpr int kEdgeLanded = Works::kBarriersEnd;  // an mbarrier
  static constexpr int kSharedBytes = kEdgeLanded + 8;

  FARSPAN_DEVICE static void init() {
    Keys::init(kMultipliers / kLanes);
    Values::init(kMultipliers / kLanes);
    Works::init(kMultipliers / kLanes + 2);
    init_barrier(kEdgeLanded, 1);
  }

  // A whole warp calls these. Work without rows is the last.
  FARSPAN_DEVICE static void send(Works& works, const Work& work) {
    works.wait_until_empty();
    sync_warp();  // a late lane could miss the phase
    if (lane_index() == 0) {
      const int fields[] = {work.rows.begin, work.rows.end, work.keys.begin,
                            work.keys.end,   work.kv_head,  work.owner};
      FARSPAN_UNROLL
      for (int i = 0; i < 6; ++i)
        store_shared<1>(works.buffer() + 4 * i, {{static_cast<uint32_t>(fields[i])}});
      arrive(works.full());
    }
    works.advance();
  }
  FARSPAN_DEVICE static Work receive(Works& works) {
    works.wait_until_full();
    const auto field = [&](int i) {
      return uniform(static_cast<int>(load_shared<1>(works.buffer() + 4 * i).at[0]));
    };
    const Work work{{field(0), field(1)}, {field(2), field(3)}, field(4), field(5)};
    sync_warp();
    works.release();
    return work;
  }
};

}  // namespace farspan::cuda
