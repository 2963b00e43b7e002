#pragma once

#include "backends/cuda/attention_work.h"

namespace farspan::cuda {

// Brings tiles of packed pages to shared memory as they are. One lands while the other is read. Keys outside
// the block's range, and channels past the track's, are zeros and are never read.
template <class T>
class PackedTiles {
 public:
  using Pages = PackedView;
  static constexpr int kSharedBytes = 2 * T::kTileBytes;

  FARSPAN_DEVICE static const float* balance(const Pages& pages, int kv_head) {
    return pages.balance.data ? pages.balance.at(0, kv_head) : nullptr;
  }

  FARSPAN_DEVICE PackedTiles(const Pages& pages, const Work& work, int first_key)
      : pages_(pages), work_(work) {
    fetch(first_key);
  }

  // Makes the tile at `first_key` ready, once the whole block is done with the one before, and starts the
  // next.
  FARSPAN_DEVICE void advance(int first_key) {
    wait_for_copies<0>();
    sync_block();
    landing_ = keys();
    if (first_key + T::kTileKeys < work_.keys.end) fetch(first_key + T::kTileKeys);
  }

  // Offsets in shared memory.
  FARSPAN_DEVICE int keys() const { return T::kTileBytes - landing_; }
  FARSPAN_DEVICE int values() const { return keys() + 2 * T::kKeyWidth; }

  // A bad row's key is NaN already.
  FARSPAN_DEVICE void spoil(int /*key*/, float (&/*scores*/)[4]) const {}

 private:
  FARSPAN_DEVICE void fetch(int first_key) const {
    constexpr int kKeysAtOnce = T::kThreads / kLanesPerKey;
    static_assert(T::kTileKeys % kKeysAtOnce == 0);
    FARSPAN_UNROLL
    for (int pass = 0; pass < T::kTileKeys / kKeysAtOnce; ++pass) {
      const int key = pass * kKeysAtOnce + thread_index() / kLanesPerKey;
      const bool wanted = work_.keys.holds(first_key + key);
      const char* row = wanted ? pages_.row_at(work_.table, first_key + key, work_.kv_head) : pages_.data;
      const int to = landing_ + key * T::kPitch;
      copy<T::kKeyWidth>(to, row, 0, wanted ? pages_.key_chunks : 0);
      copy<T::kValueWidth>(to + 2 * T::kKeyWidth, row, pages_.key_chunks, wanted ? pages_.value_chunks : 0);
    }
    commit_copies();
  }

  template <int kWidth>
  FARSPAN_DEVICE static void copy(int to, const char* row, int first_chunk, int chunks) {
    static_assert(kWidth % (kChunk * kLanesPerKey) == 0);
    FARSPAN_UNROLL
    for (int first = 0; first < kWidth / kChunk; first += kLanesPerKey) {
      const int chunk = first + thread_index() % kLanesPerKey;
      copy_async<16>(to + 16 * chunk, chunk < chunks ? row + 16 * (first_chunk + chunk) : row,
                     chunk < chunks);
    }
  }

  const Pages& pages_;
  const Work& work_;
  int landing_ = 0;
};

}  // namespace farspan::cuda
