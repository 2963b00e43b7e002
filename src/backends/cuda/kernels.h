#pragma once

// The arguments of each kernel, as plain data that points to device memory, and the calls that launch them.

#include <cstdint>

#include "backends/cuda/device.h"

namespace farspan::cuda {

constexpr int kSegment = 1024;  // kSegmentKeys
constexpr int kChunk = 8;       // channels: 16 bytes of float16
constexpr int kMostValueWidth = 512;

// [T, H] or [T, H, D] with a contiguous last axis.
template <class T>
struct Rows {
  T* data = nullptr;
  int64_t token_stride = 0;
  int64_t head_stride = 0;

  FARSPAN_DEVICE T* at(int64_t token, int head = 0) const {
    return data + token * token_stride + head * head_stride;
  }
};

struct PartialView {
  Rows<float> max;
  Rows<float> sum;
  Rows<float> values;
  int tokens = 0;
  int heads = 0;
  int width = 0;
};

struct SequencesView {
  const int32_t* query_starts = nullptr;
  int count = 0;
  Rows<const int32_t> block_table;

  FARSPAN_DEVICE bool hold(int token) const {
    return token >= query_starts[0] && token < query_starts[count];
  }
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

  FARSPAN_DEVICE char* row_at(const int32_t* table, int row, int head) const {
    const int64_t slot = (int64_t{head} << page_shift) + (row & ((1 << page_shift) - 1));
    return data + table[row >> page_shift] * page_bytes + slot * (16 * (key_chunks + value_chunks));
  }
};

struct alignas(8) Place {
  int32_t page;
  int32_t slot;
};

// [P, B, heads, ...], with strides in bytes.
struct PagedBytes {
  char* data = nullptr;
  int64_t page_stride = 0;
  int64_t slot_stride = 0;
  int64_t head_stride = 0;

  FARSPAN_DEVICE char* at(Place place, int head) const {
    return data + place.page * page_stride + place.slot * slot_stride + head * head_stride;
  }
};

enum class Code : uint8_t { f16, bf16, e4m3 };

constexpr int kMostGroups = 8;

// One Channels of RowPages. If absent, it has no chunks.
struct ChannelsView {
  PagedBytes codes;
  PagedBytes scales;
  Code code = Code::f16;
  bool float_scales = false;  // or e8m0
  int chunks = 0;
  int copy_bytes = 0;     // 4, 8 or 16: what each row's address and size are a multiple of
  int groups = 0;         // 0 without scales
  int group_inverse = 0;  // chunk * group_inverse >> 16 is the chunk's group
};

struct RowPagesView {
  ChannelsView key;
  ChannelsView key_tail;
  ChannelsView value;
  int page_rows = 0;
};

struct AttendArgs {
  Rows<const float> queries;
  int key_width = 0;
  int group = 0;    // query heads for each KV head
  float scale = 0;  // times log2(e)
  SequencesView sequences;
  Rows<const int32_t> ranges;  // of rows, or of ranks in `lists`
  Rows<const Place> lists;     // optional
  PartialView partial;
  // With split-K, one block reduces one segment, and stores it as token * segments + segment of `split`.
  int segments = 0;
  PartialView split;
};

// Each throws std::runtime_error if CUDA refuses the launch. None takes an empty batch.
void launch_attend(const AttendArgs& args, const PackedView& pages, Stream stream);
void launch_attend(const AttendArgs& args, const RowPagesView& pages, Stream stream);
void launch_fold_segments(const AttendArgs& args, Stream stream);

// For tokens [first_token, first_token + tokens): the places of the used entries of each list, in order, and
// the range [0, their count).
struct ListArgs {
  Rows<const int32_t> indices;
  int width = 0;
  int first_token = 0;
  int tokens = 0;
  SequencesView sequences;
  int page_rows = 0;
  Rows<Place> lists;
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

struct NormArgs {
  Rows<const float> x;
  const float* weight = nullptr;  // optional
  float eps = 0;
  Rows<float> out;
  int tokens = 0;
  int heads = 0;
  int width = 0;
};
void launch_rms_norm(const NormArgs& args, Stream stream);

struct AngleArgs {
  const int32_t* positions = nullptr;
  const float* frequencies = nullptr;
  float scale = 0;
  Rows<float> out;
  int tokens = 0;
  int pairs = 0;
};
void launch_rope_angles(const AngleArgs& args, Stream stream);

struct RopeArgs {
  Rows<float> x;
  Rows<const float> angles;
  bool interleaved = false;
  bool back = false;
  int tokens = 0;
  int heads = 0;
  int pairs = 0;
};
void launch_rope(const RopeArgs& args, Stream stream);

}  // namespace farspan::cuda
