#pragma once

#include "backends/cuda/attention_work.h"

namespace farspan::cuda {

// Gathers rows of RowPages, and decodes them to float16 once for all the block's heads. The next tile's codes
// land while this one is read. Eight lanes look after one key.
template <class T>
class RowTiles {
  static_assert(T::kTileKeys * kLanesPerKey == T::kThreads);
  // Shared memory: the tile; the codes, each run where it will lie in the tile; and a float for each key.
  static constexpr int kCodes = T::kTileBytes;
  static constexpr int kFlaws = 2 * T::kTileBytes;

 public:
  using Pages = RowPagesView;
  static constexpr int kSharedBytes = kFlaws + 4 * T::kTileKeys;

  // Float16 keeps 11 bits of a channel whatever its neighbours' sizes, and these rows are stored unbalanced.
  FARSPAN_DEVICE static const float* balance(const Pages& /*pages*/, int /*kv_head*/) { return nullptr; }

  FARSPAN_DEVICE RowTiles(const Pages& pages, const Work& work, int first_key) : pages_(pages), work_(work) {
    look_up(first_key);
    fetch(first_key);
    zero_own_row();
  }

  // Makes the tile at `first_key` ready, once the whole block is done with the one before, and starts the
  // next.
  FARSPAN_DEVICE void advance(int first_key) {
    wait_for_copies<0>();
    sync_block();
    uint32_t flaws = decode(pages_.key, 0, key_scale_) | decode(pages_.key_tail, tail_offset(), 0);
    if constexpr (T::kRoomForValues) flaws |= decode(pages_.value, 2 * T::kKeyWidth, value_scale_);
    // A weight of 0 would carry a NaN to queries that do not see its key, so it goes to the scores instead.
    const bool flawed = (ballot(flaws != 0) >> first_lane() & 0xFF) != 0;
    sync_warp();
    if (flawed) zero_own_row();
    if (member() == 0) store_shared<1>(kFlaws + 4 * own_key(), {{bits_of(flawed ? NAN : 0.0F)}});
    sync_block();
    if (first_key + T::kTileKeys < work_.keys.end) fetch(first_key + T::kTileKeys);
  }

  // Offsets in shared memory.
  FARSPAN_DEVICE int keys() const { return 0; }
  FARSPAN_DEVICE int values() const {
    return T::kRoomForValues && pages_.value.chunks > 0 ? 2 * T::kKeyWidth : 0;
  }

  // Makes NaN of those scores of the tile's keys `key` and `key + 1` whose rows are not finite.
  FARSPAN_DEVICE void spoil(int key, float (&scores)[4]) const {
    const Words<2> flaws = load_shared<2>(kFlaws + 4 * key);
    FARSPAN_UNROLL
    for (int i = 0; i < 4; ++i) scores[i] += float_of(flaws.at[i % 2]);
  }

 private:
  FARSPAN_DEVICE static int own_key() { return thread_index() / kLanesPerKey; }
  FARSPAN_DEVICE static int member() { return thread_index() % kLanesPerKey; }
  FARSPAN_DEVICE static int first_lane() { return lane_index() - member(); }
  FARSPAN_DEVICE int tail_offset() const { return 16 * pages_.key.chunks; }

  FARSPAN_DEVICE static void zero_own_row() {
    for (int at = 16 * member(); at < T::kPitch; at += 16 * kLanesPerKey) {
      store_shared<4>(own_key() * T::kPitch + at, {});
    }
  }

  // A tile ahead of its use, so that the copies do not wait for it.
  FARSPAN_DEVICE void look_up(int first_key) {
    const int key = first_key + own_key();
    place_ = {0, 0};
    if (!work_.keys.holds(key)) return;
    place_ =
        work_.list ? work_.list[key] : Place{work_.table[key / pages_.page_rows], key % pages_.page_rows};
  }

  FARSPAN_DEVICE void fetch(int first_key) {
    const bool wanted = work_.keys.holds(first_key + own_key());
    copy(pages_.key, 0, wanted);
    copy(pages_.key_tail, tail_offset(), wanted);
    key_scale_ = load_scale(pages_.key, wanted);
    if constexpr (T::kRoomForValues) {
      copy(pages_.value, 2 * T::kKeyWidth, wanted);
      value_scale_ = load_scale(pages_.value, wanted);
    }
    commit_copies();
    look_up(first_key + T::kTileKeys);
  }

  FARSPAN_DEVICE void copy(const ChannelsView& channels, int offset, bool wanted) const {
    if (channels.copy_bytes == 16) copy_by<16>(channels, offset, wanted);
    if (channels.copy_bytes == 8) copy_by<8>(channels, offset, wanted);
    if (channels.copy_bytes == 4) copy_by<4>(channels, offset, wanted);
  }

  template <int kBytes>
  FARSPAN_DEVICE void copy_by(const ChannelsView& channels, int offset, bool wanted) const {
    const char* row = channels.codes.at(place_, work_.kv_head);
    const int bytes = channels.chunks * (channels.code == Code::e4m3 ? 8 : 16);
    FARSPAN_ROLLED
    for (int at = kBytes * member(); at < bytes; at += kBytes * kLanesPerKey) {
      copy_async<kBytes>(kCodes + own_key() * T::kPitch + offset + at, row + at, wanted);
    }
  }

  // Lane i of the eight holds the scale of group i, as it is stored: a use would wait for the load.
  FARSPAN_DEVICE uint32_t load_scale(const ChannelsView& channels, bool wanted) const {
    static_assert(kMostGroups <= kLanesPerKey);
    if (!wanted || member() >= channels.groups) return 0;
    const char* scales = channels.scales.at(place_, work_.kv_head);
    return channels.float_scales ? bits_of(reinterpret_cast<const float*>(scales)[member()])
                                 : reinterpret_cast<const uint8_t*>(scales)[member()];
  }

  // Returns other than 0 if this lane met anything that is not finite in float16.
  FARSPAN_DEVICE static uint32_t decode(const ChannelsView& channels, int offset, uint32_t own_scale) {
    if (!channels.float_scales) own_scale = own_scale << 23 | (own_scale % 255 == 0 ? 0x400000 : 0);
    const int row = own_key() * T::kPitch + offset;
    uint32_t flaws = 0;
    FARSPAN_ROLLED
    for (int first = 0; first < channels.chunks; first += kLanesPerKey) {
      const int chunk = first + member();
      const int group = lesser(chunk * channels.group_inverse >> 16, kMostGroups - 1);
      const float scale = channels.groups > 0 ? float_of(shuffle(own_scale, first_lane() + group)) : 1.0F;
      if (chunk >= channels.chunks) continue;
      Words<4> pairs;
      if (channels.code == Code::e4m3) {
        const Words<2> codes = load_shared<2>(kCodes + row + 8 * chunk);
        FARSPAN_UNROLL
        for (int i = 0; i < 4; ++i) {
          const uint32_t two = codes.at[i / 2] >> (i % 2 * 16);
          pairs.at[i] = pack(Half::f16, from_e4m3(two) * scale, from_e4m3(two >> 8) * scale);
          flaws |= ((codes.at[i / 2] & 0x7F7F7F7F) + 0x01010101) & 0x80808080;  // the code for NaN
        }
      } else {
        pairs = load_shared<4>(kCodes + row + 16 * chunk);
        FARSPAN_UNROLL
        for (int i = 0; i < 4 && channels.code == Code::bf16; ++i) {
          pairs.at[i] = pack(Half::f16, float_of(pairs.at[i] << 16), float_of(pairs.at[i] & 0xFFFF0000));
        }
      }
      FARSPAN_UNROLL
      for (int i = 0; i < 4; ++i) flaws |= not_finite(pairs.at[i]);
      store_shared<4>(row + 16 * chunk, pairs);
    }
    return flaws;
  }

  // Of the low byte. The product moves the exponent's bias, and makes subnormals normal.
  FARSPAN_DEVICE static float from_e4m3(uint32_t code) {
    return float_of(static_cast<uint32_t>(static_cast<int32_t>(code << 24) >> 4) & 0x87F00000) * 0x1p120F;
  }

  const Pages& pages_;
  const Work& work_;
  Place place_{};
  uint32_t key_scale_ = 0;
  uint32_t value_scale_ = 0;
};

}  // namespace farspan::cuda
