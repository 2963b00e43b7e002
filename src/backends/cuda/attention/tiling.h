#pragma once

// The shapes of the attention kernel on tensor cores. The bits of a result depend on kSlices and kTileKeys,
// which follow from the widths and the GPU alone, and on nothing else here.

#include "backends/cuda/attention/attention_work.h"

namespace farspan::cuda {

// The block for few query rows, which is memory-bound: two tiles land while a third is read.
template <int kWidth>
struct ShortBlock {
  static constexpr int kKeyWidth = kWidth;
  static constexpr int kValueWidth = kWidth;
  static constexpr bool kValueTiles = true;  // else the values are read from the tile of keys
  static constexpr int kTileKeys = kPlainTileKeys<kWidth>;
  static constexpr int kBuffers = 3;
  static constexpr int kWarps = 4;
  static constexpr int kRowFragments = 1;  // fragments of 16 query rows for each warp
  static constexpr int kSlices = 1;        // warps that share those rows, each with a slice of the channels
  // So many k-steps of the queries, of 16 channels each, stay in shared memory for want of registers.
  static constexpr int kSharedKSteps = kWidth > 128 ? 12 : 0;
  static constexpr bool kIsForHopper = false;
};

// On Hopper, row pages must give the bits of a prefill on their packed copy.
template <int kWidth>
struct HopperBlock : ShortBlock<kWidth> {
  static constexpr int kTileKeys = kHopperTileKeys<kWidth>;
  static constexpr bool kIsForHopper = true;
};

// The block for many query rows. With 16 to a warp, reading keys from shared memory takes longer than their
// products. Two blocks fit a multiprocessor, so that one's products hide the other's softmax.
template <int kWidth>
struct TallBlock : ShortBlock<kWidth> {
  static constexpr int kBuffers = 2;
  static constexpr int kRowFragments = 2;
  static constexpr int kSharedKSteps = kWidth > 64 ? kWidth / 16 : 0;
};

// The block for MLA, CSA and HCA. The accumulators of 64 rows are half of a multiprocessor's registers.
template <int kWidth>
struct LatentBlock {
  static constexpr int kKeyWidth = kWidth;
  static constexpr int kValueWidth = kMaxLatentValueWidth;
  static constexpr bool kValueTiles = false;
  static constexpr int kTileKeys = 32;
  static constexpr int kBuffers = 2;
  static constexpr int kWarps = 8;
  static constexpr int kRowFragments = 1;
  static constexpr int kSlices = 2;
  static constexpr int kSharedKSteps = 2;
  static constexpr bool kIsForHopper = false;
};

template <class Block>
struct Tiling : Block {
  static constexpr int kThreads = Block::kWarps * kLanes;
  static constexpr int kRows = 16 * Block::kRowFragments * Block::kWarps / Block::kSlices;
  // A tile's row is float16. An odd number of 16 bytes spreads 8 rows over all banks.
  static constexpr int kPitch = 2 * Block::kKeyWidth + 16;
  static constexpr int kTileBytes = Block::kTileKeys * kPitch;

  // A warp copies adjacent keys, a few in each pass. The lanes of one key take its chunks, a few in each
  // round.
  static constexpr int kWarpKeys = Block::kTileKeys / Block::kWarps;
  static constexpr int kPassKeys = kLanes / kLanesPerKey;
  static constexpr int kPasses = kWarpKeys / kPassKeys;
  static constexpr int kRounds = Block::kKeyWidth / (kChunk * kLanesPerKey);

  // What a thread copies.
  struct Copier {
    int key;     // the key that it copies in the first pass
    int member;  // among the lanes of that key, and so its chunk in the first round
    int lane;

    FARSPAN_DEVICE Copier() {
      const unsigned thread = opaque(thread_index());
      key = static_cast<int>(thread / kLanes * kWarpKeys + thread % kLanes / kLanesPerKey);
      member = static_cast<int>(thread % kLanesPerKey);
      lane = static_cast<int>(thread % kLanes);
    }
    FARSPAN_DEVICE int key_in(int pass) const { return key + pass * kPassKeys; }
    FARSPAN_DEVICE int chunk_in(int round) const { return member + round * kLanesPerKey; }
    FARSPAN_DEVICE int lane_of(int other_member) const { return lane - member + other_member; }
    FARSPAN_DEVICE bool has_chunk(int round, int width) const {
      return kChunk * kLanesPerKey * round < width - kChunk * member;
    }
    // Returns an offset in shared memory, where the tile's first row has its chunk 0 at `start`.
    FARSPAN_DEVICE int chunk_at(int start, int pass, int round) const {
      return (start + key * kPitch + 16 * member) + (pass * kPassKeys * kPitch + 16 * kLanesPerKey * round);
    }
  };

  static_assert(kSegment % Block::kTileKeys == 0 && kWarpKeys % kPassKeys == 0);
  static_assert(Block::kKeyWidth % (kChunk * kLanesPerKey) == 0 && Block::kValueWidth <= Block::kKeyWidth);
};

}  // namespace farspan::cuda
