#pragma once

// How index keys reach shared memory as float16.

#include "backends/cuda/device/half_range.h"
#include "backends/cuda/indexer/indexer_work.h"

namespace farspan::cuda {

constexpr int kStripKeys = 16;  // the rows of one product

// Keys that suit tensor cores, and how their rows wait in shared memory: the codes, then the scales.
struct StagedKeys {
  AnyChannels key;
  PageRows page_rows;
  int code_bytes;
  int pitch;
  uint32_t block_groups = 0;  // a byte for each kScaleBlock channels: which scale is theirs
  // A strip is one aligned span of bytes, scales and all. The cache's FP8 and FP4 rows lie at multiples of
  // only 4 bytes, and would take four times the copies one by one.
  bool whole_strips = false;

  explicit StagedKeys(const IndexKeys& keys) : key(keys.key), page_rows(keys.page_rows) {
    if (key.code == Number::f16 || key.code == Number::bf16) {
      code_bytes = 2 * key.width;
      pitch = 2 * kIndexWidth + 16;
      return;
    }
    code_bytes = key.code == Number::e4m3 ? key.width : key.width / 2;
    pitch = code_bytes + 4 * (key.scale == Number::f32 ? key.groups : std::min(key.groups, 1));
    for (int block = 0; block < kIndexWidth / kScaleBlock && key.groups > 0; ++block) {
      block_groups |= std::min(block * kScaleBlock / key.group, key.groups - 1) << 8 * block;
    }
    const PagedBytes& codes = key.codes;
    whole_strips = key.groups > 0 && key.scales.data == codes.data + code_bytes &&
                   codes.slot_stride == pitch && key.scales.slot_stride == pitch &&
                   key.scales.page_stride == codes.page_stride && page_rows.count % kStripKeys == 0 &&
                   (reinterpret_cast<uintptr_t>(codes.data) | codes.page_stride) % 16 == 0;
    if (!whole_strips) pitch |= 4;  // an odd number of words spreads the rows over the banks
  }
};

// A tile has a strip for each warp, which copies it a few tiles ahead and decodes it for the whole block. A
// key is its float16 row times its factor. In decoding, two lanes share a key.
template <Number kCode, int kWarps>
class IndexTiles {
  static constexpr bool kCoded = kCode == Number::e4m3 || kCode == Number::e2m1;
  static constexpr int kOwnChunks = kIndexWidth / kChunk / 2;
  static constexpr int kChunkBytes = kCode == Number::e2m1 ? 4 : kCoded ? 8 : 16;
  static constexpr int kStages = kCoded ? 3 : 2;
  static constexpr int kStagedStripBytes = kStripKeys * (2 * kOwnChunks * kChunkBytes + (kCoded ? 20 : 16));

 public:
  static constexpr int kTileKeys = kWarps * kStripKeys;
  // The factor follows the row. An odd number of 16 bytes spreads 8 rows over all banks.
  static constexpr int kFactor = 2 * kIndexWidth;
  static constexpr int kPitch = kFactor + 16;
  static constexpr int kSharedBytes = kTileKeys * kPitch + kStages * kWarps * kStagedStripBytes;

  // Tiles start at the strip that holds the first of `keys`.
  FARSPAN_DEVICE IndexTiles(const StagedKeys& source, const int32_t* table, Range keys)
      : source_(source), table_(table), keys_(keys) {
    const int own = first_key() + warp_index() * kStripKeys;
    PageSlot places[kStages];
    FARSPAN_UNROLL
    for (int stage = 0; stage < kStages; ++stage) places[stage] = look_up(own + stage * kTileKeys);
    next_ = look_up(own + kStages * kTileKeys);
    FARSPAN_UNROLL
    for (int stage = 0; stage < kStages; ++stage) fetch(own + stage * kTileKeys, places[stage], stage);
  }

  FARSPAN_DEVICE int first_key() const { return keys_.begin / kStripKeys * kStripKeys; }

  // Makes the tile at `first_key` ready, once the whole block is done with the one before. The rows of keys
  // outside the range may hold anything.
  FARSPAN_DEVICE void advance(int first_key) {
    const int own = first_key + warp_index() * kStripKeys;
    wait_for_copies<kStages - 1>();
    sync_block();
    if (own < keys_.end) decode(staged_strip(stage_) + own_key() * source_.pitch);
    sync_block();
    fetch(own + kStages * kTileKeys, next_, stage_);
    next_ = look_up(own + (kStages + 1) * kTileKeys);
    stage_ = stage_ + 1 == kStages ? 0 : stage_ + 1;
  }

 private:
  FARSPAN_DEVICE static int own_key() { return lane_index() % kStripKeys; }
  FARSPAN_DEVICE static int first_chunk() { return lane_index() / kStripKeys * kOwnChunks; }
  FARSPAN_DEVICE static int tile_row() { return (warp_index() * kStripKeys + own_key()) * kPitch; }
  FARSPAN_DEVICE static int staged_strip(int stage) {
    return kTileKeys * kPitch + (stage * kWarps + warp_index()) * kStagedStripBytes;
  }

  // This is called a tile ahead of its use, so that the copies do not wait for it.
  FARSPAN_DEVICE PageSlot look_up(int strip) const {
    return nearest_place(table_, source_.page_rows, keys_, strip + own_key());
  }

  FARSPAN_DEVICE void fetch(int strip, PageSlot place, int stage) const {
    const int to = staged_strip(stage);
    if (strip < keys_.end) {
      if (kCoded && source_.whole_strips) {
        const char* from = source_.key.codes.at({place.page, place.slot & -kStripKeys}, 0);
        FARSPAN_UNROLL
        for (int first = 0; first < kStagedStripBytes; first += 16 * kLanes) {
          const int at = first + 16 * lane_index();
          if (at < kStripKeys * source_.pitch) copy_async<16>(to + at, from + at, true);
        }
      } else if (!kCoded && source_.key.code_alignment == 16) {
        copy_rows<16>(place, to);
      } else {
        copy_rows<4>(place, to);
        if (kCoded && lane_index() < kStripKeys) copy_scales(place, to + own_key() * source_.pitch);
      }
    }
    commit_copies();
  }

  template <int kBytes>
  FARSPAN_DEVICE void copy_rows(PageSlot own, int to) const {
    FARSPAN_ROLLED
    for (int key = lane_index() / kLanesPerKey; key < kStripKeys; key += kLanes / kLanesPerKey) {
      const PageSlot place{static_cast<int32_t>(shuffle(own.page, key)),
                           static_cast<int32_t>(shuffle(own.slot, key))};
      const char* row = source_.key.codes.at(place, 0);
      FARSPAN_ROLLED
      for (int at = kBytes * (lane_index() % kLanesPerKey); at < source_.code_bytes;
           at += kBytes * kLanesPerKey) {
        copy_async<kBytes>(to + key * source_.pitch + at, row + at, true);
      }
    }
  }

  // Single bytes cannot be copied asynchronously.
  FARSPAN_DEVICE void copy_scales(PageSlot place, int staged_row) const {
    const AnyChannels& key = source_.key;
    if (key.groups == 0) return;
    const int to = staged_row + source_.code_bytes;
    const auto* from = reinterpret_cast<const uint8_t*>(key.scales.at(place, 0));
    uint32_t bytes = 0;
    FARSPAN_UNROLL
    for (int group = 0; group < kIndexWidth / kScaleBlock; ++group) {
      if (group >= key.groups) continue;
      if (key.scale == Number::f32) {
        copy_async<4>(to + 4 * group, from + 4 * group, true);
      } else {
        bytes |= uint32_t{from[group]} << 8 * group;
      }
    }
    if (key.scale != Number::f32) store_shared<1>(to, {{bytes}});
  }

  FARSPAN_DEVICE void decode(int staged_row) const {
    float factor = 1;
    if constexpr (kCoded) {
      factor = decode_codes(staged_row);
    } else if constexpr (kCode == Number::bf16) {
      factor = decode_bfloat16(staged_row);
    } else {
      factor = copy_float16(staged_row);
    }
    if (first_chunk() == 0) store_shared<1>(tile_row() + kFactor, {{bits_of(factor)}});
  }

  FARSPAN_DEVICE Words<4> load_halves(int staged_row, int chunk) const {
    return 16 * chunk < source_.code_bytes ? load_shared<4>(staged_row + 16 * chunk) : Words<4>{};
  }

  FARSPAN_DEVICE static uint32_t amax_of_key(uint32_t own) {
    return update_amax(own, float_of(shuffle(own, lane_index() ^ kStripKeys)));
  }

  FARSPAN_DEVICE float copy_float16(int staged_row) const {
    Words<4> chunks[kOwnChunks];
    FARSPAN_UNROLL
    for (int i = 0; i < kOwnChunks; ++i) chunks[i] = load_halves(staged_row, first_chunk() + i);
    FARSPAN_UNROLL
    for (int i = 0; i < kOwnChunks; ++i) store_shared<4>(tile_row() + 16 * (first_chunk() + i), chunks[i]);
    return 1;
  }

  // Reads the row twice, since registers are scarce.
  FARSPAN_DEVICE float decode_bfloat16(int staged_row) const {
    uint32_t amax = 0;
    FARSPAN_UNROLL
    for (int i = 0; i < kOwnChunks; ++i) {
      const Words<4> pairs = load_halves(staged_row, first_chunk() + i);
      for (const uint32_t pair : pairs.at)
        amax = update_amax(update_amax(amax, float_of(pair)), float_of(pair << 16));
    }
    const HalfRange range(amax_of_key(amax));
    FARSPAN_ROLLED
    for (int chunk = first_chunk(); chunk < first_chunk() + kOwnChunks; ++chunk) {
      Words<4> pairs = load_halves(staged_row, chunk);
      for (uint32_t& pair : pairs.at) {
        pair = pack(Half::f16, float_of(pair << 16) * range.up, float_of(pair & 0xFFFF0000) * range.up);
      }
      store_shared<4>(tile_row() + 16 * chunk, pairs);
    }
    return range.down;
  }

  FARSPAN_DEVICE float scale_of_block(int staged_row, int block) const {
    const AnyChannels& key = source_.key;
    if (key.groups == 0) return 1;
    const int group = static_cast<int>(source_.block_groups >> 8 * block & 0xFF);
    const int scales = staged_row + source_.code_bytes;
    if (key.scale == Number::f32) return float_of(load_shared<1>(scales + 4 * group).at[0]);
    return from_e8m0(load_shared<1>(scales).at[0] >> 8 * group);
  }

  // The row's largest scale goes into the factor, and the codes are multiplied by their own over that. So a
  // row with one scale is exact, as is one whose scales are powers of two that lie within 2^22.
  FARSPAN_DEVICE float decode_codes(int staged_row) const {
    constexpr int kBlockChunks = kScaleBlock / kChunk;
    constexpr float kRaised = 0x1p15F;
    static_assert(kOwnChunks == 2 * kBlockChunks);
    const int first_block = first_chunk() / kBlockChunks;
    const float scales[2] = {scale_of_block(staged_row, first_block),
                             scale_of_block(staged_row, first_block + 1)};
    const float amax = float_of(amax_of_key(update_amax(update_amax(1, scales[0]), scales[1])));
    // Whatever lies past the row decodes to something finite, which meets the query's zeros.
    Words<kChunkBytes / 4> codes[kOwnChunks];
    uint32_t nans = 0;
    FARSPAN_UNROLL
    for (int i = 0; i < kOwnChunks; ++i) {
      const int at = kChunkBytes * (first_chunk() + i);
      FARSPAN_UNROLL
      for (int word = 0; word < kChunkBytes / 4; ++word) {
        codes[i].at[word] = load_shared<1>(staged_row + at + 4 * word).at[0];
        if (kCode == Number::e4m3 && at < source_.code_bytes) nans |= e4m3_nans(codes[i].at[word]);
      }
    }
    FARSPAN_UNROLL
    for (int block = 0; block < 2; ++block) {
      // A NaN anywhere in the row makes NaN of its score.
      const float ratio = nans != 0 ? NAN : scales[block] / amax * kRaised;
      const uint32_t ratios = pack(Half::f16, ratio, ratio);
      FARSPAN_UNROLL
      for (int i = block * kBlockChunks; i < (block + 1) * kBlockChunks; ++i) {
        Words<4> pairs;
        FARSPAN_UNROLL
        for (int pair = 0; pair < 4; ++pair) pairs.at[pair] = multiply_pairs(pair_of(codes[i], pair), ratios);
        store_shared<4>(tile_row() + 16 * (first_chunk() + i), pairs);
      }
    }
    return amax * ((kCode == Number::e4m3 ? kE4m3PairFactor : kE2m1PairFactor) / kRaised);
  }

  FARSPAN_DEVICE static uint32_t pair_of(Words<1> e2m1, int pair) {
    return e2m1_pair_apart(e2m1.at[0], pair);
  }
  FARSPAN_DEVICE static uint32_t pair_of(Words<2> e4m3, int pair) {
    return e4m3_pair_apart(e4m3.at[pair / 2], pair % 2);
  }

  const StagedKeys& source_;
  const int32_t* table_;
  Range keys_;
  PageSlot next_{};
  int stage_ = 0;
};

// Returns the distance between the two channels that decoding puts in one float16 pair.
inline int pair_distance(Number code) { return code == Number::e2m1 ? 4 : code == Number::e4m3 ? 2 : 1; }

}  // namespace farspan::cuda
