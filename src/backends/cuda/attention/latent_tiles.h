#pragma once

#include "backends/cuda/attention/latent_block.h"

namespace farspan::cuda::latent {

// Gathers a tile's rows into its panels, and decodes them to float16 in place. Each of the eight warps has
// eight keys to itself. A tile comes in two halves of its channels, so that one is decoded while the other
// lands.
template <int kPanels>
class Tiles {
 public:
  FARSPAN_DEVICE Tiles(const LatentArgs& args, const Work& work) : args_(args), work_(work) {
    look_up(first_key_of(work));
  }

  // Each tile in turn is located, fetched and decoded. Past the last one these do nothing.
  FARSPAN_DEVICE void locate(int key) {
    body_ = address_in(pages().body.codes);
    tail_ = address_in(pages().tail.codes);
    if (pages().body.code == Number::e4m3) load_scales();
    look_up(key + kTileKeys);
  }

  FARSPAN_DEVICE void fetch(int key, int buffer) const {
    if (!exists(key)) return;
    copy_half<0>(buffer);
    copy_half<1>(buffer);
  }

  // Asks L2 for the rows of the next fetch.
  FARSPAN_DEVICE void prefetch_next() const {
    if (!args_.prefetches || place_.page < 0) return;
    const int part = Loader().part();
    const char* row = pages().body.codes.at(place_, work_.kv_head) + kPanelRowBytes * part;
    prefetch(row);
    if (pages().body.code != Number::e4m3) prefetch(row + 4 * kPanelRowBytes);
    if (part < 2) prefetch(pages().tail.codes.at(place_, work_.kv_head) + part * (kPanelRowBytes - 1));
  }

  FARSPAN_DEVICE void decode(int key, int buffer) const {
    if (!exists(key)) return;
    decode_half<0>(buffer);
    decode_half<1>(buffer);
    publish_to_products();
  }

 private:
  static constexpr int kBodyPanels = kPanels - 1;
  static constexpr int kHalfPanels = 4;
  static constexpr int kWarpKeys = 8;

  // A lane looks up one key of its warp. In FP8 it also decodes one panel of that key in each half.
  struct Loader {
    int lane;
    int first_key;  // the first key of this lane's warp, within the tile

    FARSPAN_DEVICE Loader() {
      const unsigned thread = opaque(thread_index());
      lane = static_cast<int>(thread % kLanes);
      first_key = static_cast<int>(thread / kLanes * kWarpKeys);
    }
    FARSPAN_DEVICE int key() const { return lane & (kWarpKeys - 1); }
    FARSPAN_DEVICE int part() const { return lane >> 3; }
    FARSPAN_DEVICE int rows_in(int buffer) const { return buffer + first_key * kPanelRowBytes; }
  };

  FARSPAN_DEVICE const LatentPagesView& pages() const { return args_.pages; }
  FARSPAN_DEVICE bool exists(int key) const { return key < work_.keys.end || key == 0; }

  FARSPAN_DEVICE uint64_t address_in(const PagedBytes& rows) const {
    return place_.page < 0 ? 0 : reinterpret_cast<uint64_t>(rows.at(place_, work_.kv_head));
  }
  FARSPAN_DEVICE static uint64_t of_lane(uint64_t address, int lane) {
    const uint64_t high = shuffle(static_cast<uint32_t>(address >> 32), lane);
    return high << 32 | shuffle(static_cast<uint32_t>(address), lane);
  }

  FARSPAN_DEVICE void look_up(int first_key) {
    const Loader own;
    const int key = first_key + own.first_key + own.key();
    place_ = work_.keys.holds(key) ? work_.place_of(args_.attend, key, pages().page_rows) : PageSlot{-1, 0};
  }

  // The scales stay as they are stored, since a use would wait for the load.
  FARSPAN_DEVICE void load_scales() {
    const AnyChannels& body = pages().body;
    scales_[0] = scales_[1] = 0;
    if (place_.page < 0 || body.groups == 0) return;
    const char* row = body.scales.at(place_, work_.kv_head);
    FARSPAN_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int panel = min_of(kHalfPanels * half + Loader().part(), kBodyPanels - 1);
      const int group = panel * pages().group_inverse >> 16;
      scales_[half] = body.scale == Number::f32 ? reinterpret_cast<const uint32_t*>(row)[group]
                                                : reinterpret_cast<const uint8_t*>(row)[group];
    }
  }

  template <int kHalf>
  FARSPAN_DEVICE void copy_half(int buffer) const {
    const Loader own;
    if (min_of(pages().body.code_alignment, pages().tail.code_alignment) == 16) {
      FARSPAN_UNROLL
      for (int key = 0; key < kWarpKeys; key += 4) copy_keys<kHalf, 16>(own, key, buffer);
    } else {
      FARSPAN_ROLLED
      for (int key = 0; key < kWarpKeys; ++key) copy_keys<kHalf, 4>(own, key, buffer);
    }
    commit_copies();
  }

  // Lanes copy lines of 128 bytes together, of kBytes / 4 keys at once. A line of FP8 is for two panels. Its
  // first 64 codes land in the front of the first one's row, and the others in the back of the second's.
  template <int kHalf, int kBytes>
  FARSPAN_DEVICE void copy_keys(const Loader& own, int first, int buffer) const {
    constexpr unsigned kLineLanes = kPanelRowBytes / kBytes;
    const int key = first + static_cast<int>(own.lane / kLineLanes);
    const int byte = static_cast<int>(own.lane % kLineLanes) * kBytes;
    const int to = own.rows_in(buffer) + key * kPanelRowBytes + (byte ^ 16 * key);
    const uint64_t body = of_lane(body_, key);
    const bool wanted = body != 0;
    const char* from = opaque(reinterpret_cast<const char*>(body + byte));
    constexpr int kFirst = kHalfPanels * kHalf;
    constexpr int kEnd = kHalf == 0 ? kHalfPanels : kBodyPanels;
    if (pages().body.code == Number::e4m3) {
      const int back = byte >> 6;
      FARSPAN_UNROLL
      for (int panel = kFirst; panel < kEnd; panel += 2) {
        if (panel + 1 < kEnd || back == 0)
          copy_async<kBytes>(to + (panel + back) * kPanelBytes, from + panel * kPanelWidth, wanted);
      }
    } else {
      FARSPAN_UNROLL
      for (int panel = kFirst; panel < kEnd; ++panel)
        copy_async<kBytes>(to + panel * kPanelBytes, from + panel * kPanelRowBytes, wanted);
    }
    if constexpr (kHalf == 1) {
      from = reinterpret_cast<const char*>(of_lane(tail_, key) + byte);
      copy_async<kBytes>(to + kBodyPanels * kPanelBytes, from, wanted);
    }
  }

  template <int kHalf>
  FARSPAN_DEVICE void decode_half(int buffer) const {
    wait_for_copies<1 - kHalf>();
    sync_warp();
    constexpr int kFirst = kHalfPanels * kHalf;
    constexpr int kEnd = kHalf == 0 ? kHalfPanels : kBodyPanels;
    const Loader own;
    if (pages().body.code == Number::bf16) decode_bf16<kFirst, kEnd>(own, buffer);
    if (pages().body.code == Number::e4m3 && (kEnd == kFirst + kHalfPanels || kFirst + own.part() < kEnd))
      decode_e4m3(own, buffer + (kFirst + own.part()) * kPanelBytes, scales_[kHalf]);
    if (kHalf == 1 && pages().tail.code == Number::bf16) decode_bf16<kBodyPanels, kPanels>(own, buffer);
  }

  // The warp's rows of a panel are two chunks for each lane. Each chunk is loaded two turns ahead.
  template <int kFirst, int kEnd>
  FARSPAN_DEVICE static void decode_bf16(const Loader& own, int buffer) {
    constexpr int kChunks = 2 * (kEnd - kFirst);
    constexpr int kAhead = 3;
    const int start = own.rows_in(buffer) + kFirst * kPanelBytes + 16 * own.lane;
    const auto chunk_at = [&](int i) { return start + i / 2 * kPanelBytes + i % 2 * 16 * kLanes; };
    Words<4> chunks[kChunks];
    FARSPAN_UNROLL
    for (int i = 0; i < kChunks + kAhead; ++i) {
      if (i >= kAhead) {
        Words<4>& chunk = chunks[i - kAhead];
        FARSPAN_UNROLL
        for (uint32_t& pair : chunk.at)
          pair = pack(Half::f16, float_of(pair << 16), float_of(pair & 0xFFFF0000));
        store_shared<4>(chunk_at(i - kAhead), chunk);
      }
      if (i < kChunks) chunks[i] = load_shared<4>(chunk_at(i));
    }
  }

  // A scale becomes a sum of two float16, so that a product is rounded about once, and with a power of two
  // not at all. A row is decoded towards its codes, so that none is overwritten before it is read.
  FARSPAN_DEVICE void decode_e4m3(const Loader& own, int panel, uint32_t stored) const {
    const AnyChannels& body = pages().body;
    const float scale = body.groups == 0            ? 1.0F
                        : body.scale == Number::f32 ? float_of(stored)
                                                    : from_e8m0(stored);
    const float factor = fabsf(scale) <= kLargestRowScale ? scale * kE4m3PairFactor : NAN;
    const uint32_t high = pack(Half::f16, factor, factor);
    const float rest = factor - unpack(Half::f16, static_cast<uint16_t>(high));
    const uint32_t low = pack(Half::f16, rest, rest);
    constexpr uint32_t kInverseFactor = 0x1C001C00;  // 1 / kE4m3PairFactor, as a pair of float16

    const int row = own.rows_in(panel) + own.key() * (kPanelRowBytes + 16);
    const int mirror = own.part() % 2 == 0 ? 0x70 : 0;
    Words<4> codes[4];
    FARSPAN_UNROLL
    for (int i = 0; i < 2; ++i) codes[i] = load_shared<4>(row ^ mirror ^ 16 * (4 + i));
    FARSPAN_UNROLL
    for (int chunk = 0; chunk < 8; ++chunk) {
      Words<4> pairs;
      FARSPAN_UNROLL
      for (int i = 0; i < 4; ++i) {
        const uint32_t word = codes[chunk / 2].at[chunk % 2 * 2 + i / 2];
        const uint32_t pair = multiply_pairs(unpack_e4m3(word >> i % 2 * 16), kInverseFactor);
        pairs.at[i] = multiply_add_pairs(pair, high, multiply_pairs(pair, low));
      }
      if (chunk == 1 || chunk == 3)
        codes[2 + chunk / 2] = load_shared<4>(row ^ mirror ^ 16 * (6 + chunk / 2));
      store_shared<4>(row ^ (mirror & 0x60) ^ 16 * chunk, pairs);
    }
  }

  const LatentArgs& args_;
  const Work& work_;
  // These are of the lane's key. If no query sees it, the page is -1 and the addresses are 0.
  PageSlot place_{};  // the key's page and slot, one tile ahead of the addresses below
  uint64_t body_ = 0;
  uint64_t tail_ = 0;
  uint32_t scales_[2] = {};
};

}  // namespace farspan::cuda::latent
