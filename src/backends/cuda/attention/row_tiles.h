#pragma once

#include "backends/cuda/attention/tile_ring.h"

namespace farspan::cuda {

// Gathers rows of RowPages, and decodes them to float16 once for all the block's heads. A chunk's codes land
// where its values will lie, so the thread that copied them decodes them with no barrier in between.
//
// A weight of 0 would carry a NaN to queries that do not see its key. So a tile is left finite, and a row
// that was not is marked in its padding.
template <class T>
class RowTiles {
 public:
  using Pages = RowPagesView;
  static constexpr bool kMarksNonFinite = true;

  // Float16 keeps 11 bits of a channel whatever its neighbours' sizes, and these rows are stored unbalanced.
  FARSPAN_DEVICE static const float* balance(const Pages& /*pages*/, int /*kv_head*/) { return nullptr; }

  FARSPAN_DEVICE static bool is_marked(int tile, int key) { return load_shared<1>(mark_of(tile, key)).at[0]; }

  // Channels past the rows' own meet zeros in the queries, so they need only be finite.
  FARSPAN_DEVICE RowTiles(const AttendArgs& args, const Pages& pages, const Work& work)
      : args_(args), pages_(pages), work_(work) {
    for (int at = 16 * thread_index(); at < T::kBuffers * T::kTileBytes; at += 16 * T::kThreads) {
      store_shared<4>(at, {});
    }
    sync_block();
  }

  // Each lane of a key looks up the row of one pass.
  FARSPAN_DEVICE void look_up(int first_key) {
    const Copier own;
    const int key = first_key + own.key_in(own.member % T::kPasses);
    place_ = work_.keys.holds(key) ? work_.place_of(args_, key, pages_.page_rows) : PageSlot{0, 0};
  }

  template <Side kSide>
  FARSPAN_DEVICE void fetch(int first_key, int tile) {
    const Copier own;
    const RowPart& part = kSide == Side::keys ? pages_.keys : pages_.values;
    const bool wanted = work_.keys.holds(first_key + own.key_in(own.member % T::kPasses));
    if (part.body.code == Number::e4m3) {
      copy<8>(own, part.body, wanted, tile);
    } else {
      copy<16>(own, part.body, wanted, tile);
    }
    if (part.rope.width > 0) copy<16>(own, part.rope, wanted, tile + 2 * part.body.width);
    load_scales(own, part.body, wanted, scales_[kSide == Side::values]);
  }

  template <Side kSide>
  FARSPAN_DEVICE void decode(int tile) const {
    const Copier own;
    const RowPart& part = kSide == Side::keys ? pages_.keys : pages_.values;
    ByPass non_finite = {};
    if (part.body.code == Number::e4m3) {
      decode_e4m3(own, part, scales_[kSide == Side::values], tile, non_finite);
    } else {
      decode_halves<T::kRounds == 9 ? 3 : kBatch>(own, part.body, tile, non_finite);
    }
    if (part.rope.width > 0) decode_halves<1>(own, part.rope, tile + 2 * part.body.width, non_finite);
    FARSPAN_UNROLL
    for (int pass = 0; pass < T::kPasses; ++pass) {
      const uint32_t mark = ballot(non_finite[pass] != 0) >> own.lane_of(0) & ((1 << kLanesPerKey) - 1);
      if (own.member == 0) store_shared<1>(mark_of(tile, own.key_in(pass)), {{mark}});
    }
  }

 private:
  static_assert(kMaxRowScales <= kLanesPerKey);
  using Copier = typename T::Copier;
  using ByPass = uint32_t[T::kPasses];
  // So many rounds are decoded together, so that their waits overlap.
  static constexpr int kBatch = std::min(T::kRounds, 4);

  // Offsets in shared memory. Odd keys keep their 8 bytes of FP8 codes in other banks than even ones.
  FARSPAN_DEVICE static int mark_of(int tile, int key) { return tile + key * T::kPitch + 2 * T::kKeyWidth; }
  template <int kChunkBytes>
  FARSPAN_DEVICE static int codes_at(const Copier& own, int start, int pass, int round) {
    return own.chunk_at(start + (own.key & 1) * (16 - kChunkBytes), pass, round);
  }

  // Gives each lane the address of each pass's row, or null if it is not wanted.
  FARSPAN_DEVICE void broadcast_rows(const Copier& own, const PagedBytes& stored, bool wanted,
                                     const char* (&rows)[T::kPasses]) const {
    const auto found = wanted ? reinterpret_cast<uint64_t>(stored.at(place_, work_.kv_head)) : 0;
    FARSPAN_UNROLL
    for (int pass = 0; pass < T::kPasses; ++pass) {
      const auto word = [&](int shift) {
        return uint64_t{shuffle(static_cast<uint32_t>(found >> shift), own.lane_of(pass))} << shift;
      };
      rows[pass] = reinterpret_cast<const char*>(T::kPasses == 1 ? found : word(0) | word(32));
    }
  }

  template <int kChunkBytes>
  FARSPAN_DEVICE void copy(const Copier& own, const AnyChannels& channels, bool wanted, int to) const {
    const char* rows[T::kPasses];
    broadcast_rows(own, channels.codes, wanted, rows);
    channels.code_alignment >= kChunkBytes ? copy_by<kChunkBytes, kChunkBytes>(own, channels, rows, to)
                                           : copy_by<kChunkBytes, 4>(own, channels, rows, to);
  }

  template <int kChunkBytes, int kBytes>
  FARSPAN_DEVICE static void copy_by(const Copier& own, const AnyChannels& channels,
                                     const char* const (&rows)[T::kPasses], int to) {
    FARSPAN_ROLLED
    for (int round = 0; own.has_chunk(round, channels.width); ++round) {
      FARSPAN_UNROLL
      for (int pass = 0; pass < T::kPasses; ++pass) {
        const char* from =
            (rows[pass] ? rows[pass] : channels.codes.data) + kChunkBytes * own.chunk_in(round);
        FARSPAN_UNROLL
        for (int at = 0; at < kChunkBytes; at += kBytes) {
          copy_async<kBytes>(codes_at<kChunkBytes>(own, to, pass, round) + at, from + at, rows[pass]);
        }
      }
    }
  }

  // Lane i of a key's eight holds the scale of group i, as it is stored: a use would wait for the load.
  FARSPAN_DEVICE void load_scales(const Copier& own, const AnyChannels& channels, bool wanted,
                                  ByPass& scales) const {
    FARSPAN_UNROLL
    for (uint32_t& scale : scales) scale = 0;
    if (channels.groups == 0) return;
    const char* rows[T::kPasses];
    broadcast_rows(own, channels.scales, wanted, rows);
    FARSPAN_UNROLL
    for (int pass = 0; pass < T::kPasses; ++pass) {
      if (!rows[pass] || own.member >= channels.groups) continue;
      scales[pass] = channels.scale == Number::f32
                         ? bits_of(reinterpret_cast<const float*>(rows[pass])[own.member])
                         : reinterpret_cast<const uint8_t*>(rows[pass])[own.member];
    }
  }

  // A scale becomes a sum of two float16, so that a product is rounded about once, and with a power of two
  // not at all. A scale that could take a code past float16 counts as not finite.
  FARSPAN_DEVICE static void decode_e4m3(const Copier& own, const RowPart& part, const ByPass& scales,
                                         int tile, ByPass& non_finite) {
    const AnyChannels& channels = part.body;
    FARSPAN_UNROLL
    for (int pass = 0; pass < T::kPasses; ++pass) {
      const float stored = channels.scale == Number::f32 ? float_of(scales[pass]) : from_e8m0(scales[pass]);
      const float scale = channels.groups > 0 ? stored : 1.0F;
      non_finite[pass] = !(fabsf(scale) <= kLargestRowScale);
      const float factor = non_finite[pass] ? 0.0F : scale * kE4m3PairFactor;
      const float rounded = unpack(Half::f16, static_cast<uint16_t>(pack(Half::f16, factor, 0)));
      const uint32_t own_terms = pack(Half::f16, rounded, factor - rounded);
      for_each_batch<kBatch>(channels, [&](int first) {
        Words<2> codes[kBatch];
        uint32_t terms[kBatch];
        FARSPAN_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          const int group = own.chunk_in(first + i) * part.group_inverse >> 16;
          terms[i] = shuffle(own_terms, own.lane_of(group & (kLanesPerKey - 1)));
          codes[i] = own.has_chunk(first + i, channels.width)
                         ? load_shared<2>(codes_at<8>(own, tile, pass, first + i))
                         : Words<2>{};
        }
        FARSPAN_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          const Words<4> pairs = scaled_pairs(codes[i], terms[i]);
          if (own.has_chunk(first + i, channels.width))
            store_shared<4>(own.chunk_at(tile, pass, first + i), pairs);
          non_finite[pass] |= e4m3_nans(codes[i].at[0]) | e4m3_nans(codes[i].at[1]);
        }
      });
    }
  }

  FARSPAN_DEVICE static Words<4> scaled_pairs(Words<2> codes, uint32_t terms) {
    Words<4> pairs;
    FARSPAN_UNROLL
    for (int i = 0; i < 4; ++i) {
      const uint32_t pair = e4m3_pair_apart(select_bytes(codes.at[i / 2], 0, 0x3120), i % 2);
      pairs.at[i] = multiply_add_pairs(pair, select_bytes(terms, 0, 0x1010),
                                       multiply_pairs(pair, select_bytes(terms, 0, 0x3232)));
    }
    return pairs;
  }

  template <int kAtOnce>
  FARSPAN_DEVICE static void decode_halves(const Copier& own, const AnyChannels& channels, int at,
                                           ByPass& non_finite) {
    channels.code == Number::bf16 ? decode_as<kAtOnce, Half::bf16>(own, channels, at, non_finite)
                                  : decode_as<kAtOnce, Half::f16>(own, channels, at, non_finite);
    uint32_t any = 0;
    FARSPAN_UNROLL
    for (const uint32_t word : non_finite) any |= word;
    FARSPAN_ROLLED
    for (int round = 0; any != 0 && own.has_chunk(round, channels.width); ++round) {
      FARSPAN_UNROLL
      for (int pass = 0; pass < T::kPasses; ++pass) {
        if (non_finite[pass] != 0) store_shared<4>(own.chunk_at(at, pass, round), {});
      }
    }
  }

  template <int kAtOnce, Half kFormat>
  FARSPAN_DEVICE static void decode_as(const Copier& own, const AnyChannels& channels, int at,
                                       ByPass& non_finite) {
    FARSPAN_UNROLL
    for (int pass = 0; pass < T::kPasses; ++pass) {
      uint32_t zeros = 0;  // 0 times each value, which is NaN unless that is finite
      for_each_batch<kAtOnce>(channels, [&](int first) {
        Words<4> chunks[kAtOnce];
        FARSPAN_UNROLL
        for (int i = 0; i < kAtOnce; ++i) {
          chunks[i] = own.has_chunk(first + i, channels.width)
                          ? load_shared<4>(own.chunk_at(at, pass, first + i))
                          : Words<4>{};
        }
        FARSPAN_UNROLL
        for (int i = 0; i < kAtOnce; ++i) {
          FARSPAN_UNROLL
          for (uint32_t& pair : chunks[i].at) {
            if (kFormat == Half::bf16)
              pair = pack(Half::f16, float_of(pair << 16), float_of(pair & 0xFFFF0000));
            zeros = multiply_add_pairs(pair, 0, zeros);
          }
          if (kFormat == Half::bf16 && own.has_chunk(first + i, channels.width)) {
            store_shared<4>(own.chunk_at(at, pass, first + i), chunks[i]);
          }
        }
      });
      non_finite[pass] |= zeros;
    }
  }

  // Calls visit(first round), in the whole warp.
  template <int kAtOnce, class Visit>
  FARSPAN_DEVICE static void for_each_batch(const AnyChannels& channels, Visit visit) {
    int first = 0;
    FARSPAN_ROLLED
    do {
      visit(first);
      first += kAtOnce;
    } while (kAtOnce < T::kRounds && kChunk * kLanesPerKey * first < channels.width);
  }

  const AttendArgs& args_;
  const Pages& pages_;
  const Work& work_;
  PageSlot place_{};
  ByPass scales_[2] = {};  // the scales of the key tile and of the value tile that are being loaded
};

}  // namespace farspan::cuda
