#pragma once

#include "backends/cuda/attention/tiling.h"

namespace farspan::cuda {

enum class Side : uint8_t { keys, values };

// Tiles of keys and of values pass in turn through buffers at the start of shared memory. All but the one
// that is being read are being filled. Tiles knows the pages:
//   look_up(first_key)            finds a tile's rows, well before their copies need the answer
//   fetch<side>(first_key, tile)  starts the thread's copies of those rows
//   decode<side>(tile)            turns what the thread itself copied into float16, in place
template <class T, class Tiles>
class TileRing {
  static_assert(T::kBuffers == 2 || (T::kBuffers == 3 && T::kValueTiles));

 public:
  static constexpr int kSharedBytes = T::kBuffers * T::kTileBytes;

  FARSPAN_DEVICE TileRing(const AttendArgs& args, const typename Tiles::Pages& pages, const Work& work,
                          int first_key)
      : tiles_(args, pages, work), end_(work.keys.end) {
    tiles_.look_up(first_key);
    fetch<Side::keys>(first_key, 0);
    if constexpr (T::kBuffers == 3) fetch<Side::values>(first_key, T::kTileBytes);
  }

  // Returns the tile's offset, once the whole block is done with the one before.
  template <Side kSide>
  FARSPAN_DEVICE int next(int first_key) {
    constexpr bool kAlternates = T::kValueTiles && T::kBuffers == 2;
    if constexpr (kAlternates) reading_ = kSide == Side::keys ? T::kTileBytes : 0;  // helps the optimiser
    const int freed = reading_;
    reading_ = reading_ == kLast ? 0 : reading_ + T::kTileBytes;
    wait_for_copies<T::kBuffers - 2>();
    tiles_.template decode<kSide>(reading_);
    sync_block();
    if constexpr (kAlternates && kSide == Side::keys) {
      fetch<Side::values>(first_key, freed);
    } else {
      fetch<kAlternates ? Side::keys : kSide>(first_key + T::kTileKeys, freed);
    }
    return reading_;
  }

 private:
  static constexpr int kLast = kSharedBytes - T::kTileBytes;

  // Past the end its group is empty, so that waits count the same.
  template <Side kSide>
  FARSPAN_DEVICE void fetch(int first_key, int tile) {
    if (first_key < end_) tiles_.template fetch<kSide>(first_key, tile);
    commit_copies();
    if constexpr (kSide == Side::values || !T::kValueTiles) tiles_.look_up(first_key + T::kTileKeys);
  }

  Tiles tiles_;
  int end_;
  int reading_ = kLast;
};

}  // namespace farspan::cuda
