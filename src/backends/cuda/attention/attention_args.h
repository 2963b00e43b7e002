#pragma once

// The arguments of the attention kernels, as plain data, and the calls that launch them.

#include "backends/cuda/device/channel_views.h"

namespace farspan::cuda {

// The limits of the kernel on tensor cores.
constexpr int kMaxSeparateWidth = 256;  // the widest key or value, unless the value is part of the key
constexpr int kMaxLatentKeyWidth = 576;
constexpr int kMaxLatentValueWidth = 512;
constexpr int kMaxRowScales = 8;
constexpr float kLargestRowScale = 136;  // a larger one could take an FP8 code past float16
// The limit of the float32 kernel, whose keys may have any width.
constexpr int kMaxValueWidth = 1024;

constexpr int kDecodeRows = 8;            // heads in a block of the kernel for single tokens
constexpr int kMaxPackedCopyWidth = 128;  // the widest row pages that Hopper packs for a prefill
constexpr int kMaxWholeRowWidth = 128;    // wider row pages leave no registers for AttendArgs::whole

// The keys after which a softmax is rescaled. All kernels that may read the same pages on one GPU take the
// same.
template <int kWidth>
constexpr int kPlainTileKeys = kWidth <= 128 ? 64 : 32;
template <int kWidth>
constexpr int kHopperTileKeys = 2 * kPlainTileKeys<kWidth>;

struct PartialView {
  Rows<float> max;
  Rows<float> sum;
  Rows<float> values;
  int tokens = 0;
  int heads = 0;
  int width = 0;
};

// A page is float16 [heads, rows, key_chunks + value_chunks, 8], padded with zeros. Keys are divided by their
// balance. A row with anything not finite has a key of NaN and a value of zeros: a product with a weight of 0
// would carry a NaN in a value to queries that do not see it, whereas a score is dropped by a select.
struct PackedView {
  char* data = nullptr;
  int64_t page_bytes = 0;
  int page_shift = 0;  // log2 of the rows
  int key_chunks = 0;
  int value_chunks = 0;
  Rows<const float> balance;  // optional [1, heads, key width]

  FARSPAN_DEVICE int row_bytes() const { return 16 * (key_chunks + value_chunks); }
  FARSPAN_DEVICE char* row_at(int page, int row, int head) const {
    const int64_t slot = (int64_t{head} << page_shift) + (row & ((1 << page_shift) - 1));
    return data + page * page_bytes + slot * row_bytes();
  }
};

// The keys or the values of RowPages: the body's channels, then those of the RoPE part.
struct RowPart {
  AnyChannels body;
  AnyChannels rope;       // optional
  int group_inverse = 0;  // chunk * group_inverse >> 16 is the group of one of the body's chunks
};

struct RowPagesView {
  RowPart keys;
  RowPart values;  // the keys again, if the values are their first channels
  int page_rows = 0;
};

// A round of split-K. Each of its segments of each token is reduced alone, into its own row of `results`.
struct SplitKeys {
  int first_segment = 0;
  int segments = 0;  // 0 without a split
  int max_blocks = 0;
  PartialView results;

  FARSPAN_DEVICE int64_t index_of(int token, int segment) const {
    return int64_t{token} * segments + (segment - first_segment);
  }
};

struct AttendArgs {
  Rows<const float> queries;
  int key_width = 0;
  int group = 0;    // query heads for each KV head
  float scale = 0;  // times log2(e)
  SequencesView sequences;
  Rows<const int32_t> ranges;  // each token's range of rows, or of entries in `lists`
  Rows<const PageSlot> lists;  // optional
  PartialView partial;
  SplitKeys split;
  int max_keys = 0;       // the rows that the block table has room for, or the width of the lists
  bool whole = false;     // the partial result counts as empty, and its values come out finished
  bool in_pairs = false;  // the queries and the balance have even widths, at multiples of 8 bytes
};

// Some KV heads of all the rows that the queries see. Sequence s has the pages from s * table.token_stride
// on.
struct PackedCopy {
  PackedView pages;
  Rows<int32_t> table;
  int first_head = 0;
  int heads = 0;
};

// Each throws std::runtime_error if CUDA refuses the launch. None takes an empty batch. Those on tensor
// cores store values in pairs, at multiples of 8 bytes. Only they take `whole`.
void launch_attend_decode(const AttendArgs& args, const PackedView& pages, Stream stream);
// This is for Hopper, and `tickets` is scratch memory. The next is for the other GPUs.
void launch_attend_prefill(const AttendArgs& args, const PackedView& pages, int32_t* tickets, Stream stream);
void launch_attend_packed(const AttendArgs& args, const PackedView& pages, Stream stream);
void launch_attend_rows(const AttendArgs& args, const RowPagesView& pages, Stream stream);
void launch_attend_float32(const AttendArgs& args, const RowPagesView& pages, Stream stream);
void launch_fold_segments(const AttendArgs& args, Stream stream);
void launch_pack_rows(const AttendArgs& args, const RowPagesView& from, const PackedCopy& to, Stream stream);

// For tokens [first_token, first_token + tokens), resolving writes the page and slot of each used entry of a
// list, in order, and the range [0, their count).
struct ListArgs {
  Rows<const int32_t> indices;
  int width = 0;
  int first_token = 0;
  int tokens = 0;
  SequencesView sequences;
  int page_rows = 0;
  Rows<PageSlot> lists;
  Rows<int32_t> ranges;
};
void launch_resolve_lists(const ListArgs& args, Stream stream);

struct WriteArgs {
  SequencesView sequences;
  const int32_t* rows = nullptr;
  Rows<const float> keys;
  Rows<const float> values;
  int tokens = 0;
  int heads = 0;
  int key_width = 0;
  int value_width = 0;
};
void launch_write(const WriteArgs& args, const PackedView& pages, Stream stream);

void launch_clear(const PartialView& partial, Stream stream);
void launch_merge(Rows<const float> values, Rows<const float> lse, const PartialView& partial, Stream stream);
void launch_finish(const PartialView& partial, const float* sink, Rows<float> lse, Stream stream);

}  // namespace farspan::cuda
