#pragma once

// The keys of a source, tile by tile, as the blocks that the kernels read.

#include <array>

#include "backends/cpu/runtime/context.h"
#include "ops/attention.h"

namespace farspan::cpu {

using Blocks = std::array<const Word*, kTileBlocks>;

// Some keys of one KV head. They are rows of the sequence, or positions among the used entries of an index
// list.
struct KeySpan {
  int64_t sequence = 0;
  int64_t head = 0;
  KeyRange keys;
  int64_t token = 0;  // whose index list it is
  // Set if rows of RowPages have been packed for several tasks. It is the block of key `packed_from`.
  Word* packed = nullptr;
  int64_t packed_from = 0;
};

BlockLayout layout_of(const TrackSpec& spec, const PageCodec& codec);
Word* block_of(const PackedPages& pages, const Sequences& sequences, const BlockLayout& layout,
               int64_t sequence, int64_t head, int64_t row);
// A description of the channels for the kernels, without the rows.
StoredRows stored_rows(const Channels& channels);

// The keys that one query sees.
KeyRange keys_of(const Source& source, int64_t token);
// The keys from the first to the last that any of several queries sees.
KeyRange keys_of(const Source& source, int64_t first_token, int64_t tokens);

// Whether so many queries for each KV head are best served from the rows where they lie.
bool can_stream(const Source& source, const PageCodec& codec, int64_t queries);

// Packed pages are read where they lie. Others are gathered and packed into memory of the reader's own, once
// for all the queries of a task. Each thread has its own reader.
class KeyTiles {
 public:
  // Takes its memory from the context's scratch.
  KeyTiles(Context& context, const Source& source, const BlockLayout& layout);

  // `following` is what the same thread is likely to read next.
  void start(const KeySpan& span, const KeySpan& following);
  // Loads the tile that begins at key `first`. Only rows between the span's first and last key are read.
  void load(int64_t first);

  // Packs keys [begin, end) from RowPages. They are whole blocks, and no more than a tile has.
  void pack(int64_t begin, int64_t end, Word* out);

  // This takes the place of `load` where can_stream holds.
  void find_rows(int64_t first, StreamedRows& rows) const;

  const Word* const* blocks() const { return blocks_.data(); }
  // Returns null if there is nothing to prefetch.
  const Word* const* next_blocks() const { return packed_ != nullptr ? next_blocks_.data() : nullptr; }

 private:
  static constexpr int64_t kPlaces = kTileKeys + kPrefetchRows;

  Blocks find_blocks(const KeySpan& span, int64_t first) const;
  void list_rows(const Tensor& codes, const KeySpan& span, int64_t first, const std::byte** rows) const;
  void locate(const Channels& channels, const RowSlot* places, int64_t count, StoredRows& out,
              const std::byte** addresses) const;

  const PageCodec& codec_;
  const Source& source_;
  const PackedPages* packed_;
  BlockLayout layout_;
  KeySpan span_;
  KeySpan following_;
  Blocks blocks_{};
  Blocks next_blocks_{};

  int32_t* used_indices_ = nullptr;
  Word* tile_ = nullptr;
  float* widened_ = nullptr;
};

}  // namespace farspan::cpu
