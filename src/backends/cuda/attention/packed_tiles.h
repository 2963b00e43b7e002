#pragma once

#include "backends/cuda/attention/tile_ring.h"

namespace farspan::cuda {

// Brings tiles of packed pages to shared memory as they are. Keys outside the block's range, and channels
// past the track's, are zeros and are never read.
template <class T>
class PackedTiles {
  static_assert(16 % T::kWarpKeys == 0, "a warp's keys lie in one page");

 public:
  using Pages = PackedView;
  static constexpr bool kMarksNonFinite = false;  // a bad row's key is NaN already

  FARSPAN_DEVICE static const float* balance(const Pages& pages, int kv_head) {
    return pages.balance.data ? pages.balance.at(0, kv_head) : nullptr;
  }

  FARSPAN_DEVICE PackedTiles(const AttendArgs& args, const Pages& pages, const Work& work)
      : args_(args), pages_(pages), work_(work) {}

  FARSPAN_DEVICE void look_up(int first_key) {
    const int key = first_key + warp_index() * T::kWarpKeys;
    page_ = work_.keys.meets({key, key + T::kWarpKeys}) ? work_.page_at(args_, key >> pages_.page_shift) : 0;
  }

  template <Side kSide>
  FARSPAN_DEVICE void fetch(int first_key, int tile) const {
    const typename T::Copier own;
    const int width = kChunk * (kSide == Side::keys ? pages_.key_chunks : pages_.value_chunks);
    const char* from = pages_.row_at(page_, first_key + own.key, work_.kv_head) +
                       16 * (own.member + (kSide == Side::keys ? 0 : pages_.key_chunks));
    FARSPAN_UNROLL
    for (int pass = 0; pass < T::kPasses; ++pass, from += T::kPassKeys * pages_.row_bytes()) {
      const char* row = opaque(from);
      const bool wanted = work_.keys.holds(first_key + own.key_in(pass));
      FARSPAN_UNROLL
      for (int round = 0; round < T::kRounds; ++round) {
        copy_async<16>(own.chunk_at(tile, pass, round), row + 16 * kLanesPerKey * round,
                       wanted && own.has_chunk(round, width));
      }
    }
  }

  template <Side kSide>
  FARSPAN_DEVICE void decode(int /*tile*/) const {}

 private:
  const AttendArgs& args_;
  const Pages& pages_;
  const Work& work_;
  int page_ = 0;
};

}  // namespace farspan::cuda
