#include "backends/cpu/attention/key_tiles.h"

#include <algorithm>
#include <limits>

#include "ops/host_backend.h"

namespace farspan::cpu {

BlockLayout layout_of(const TrackSpec& spec, const PageCodec& codec) {
  return {codec.format, spec.key_width, spec.value_width};
}

Word* block_of(const PackedPages& pages, const Sequences& sequences, const BlockLayout& layout,
               int64_t sequence, int64_t head, int64_t row) {
  const int64_t block = (head * pages.page_rows + row % pages.page_rows) / kBlockRows;
  return reinterpret_cast<Word*>(page_of(pages, sequences, sequence, row)) + block * layout.size;
}

StoredRows stored_rows(const Channels& channels) {
  return {.dtype = channels.codes.dtype,
          .scale_dtype = channels.scales.dtype,
          .width = channels.width(),
          .group = channels.group()};
}

KeyRange keys_of(const Source& source, int64_t token) {
  if (!source.indices) return {*source.ranges.at<int32_t>(token, 0), *source.ranges.at<int32_t>(token, 1)};
  const int32_t* list = source.indices.at<int32_t>(token);
  int32_t used = 0;
  for (int64_t i = 0; i < source.indices.shape[1]; ++i) used += list[i] >= 0 ? 1 : 0;
  return {0, used};
}

KeyRange keys_of(const Source& source, int64_t first_token, int64_t tokens) {
  KeyRange keys{std::numeric_limits<int32_t>::max(), 0};
  for (int64_t token = first_token; token < first_token + tokens; ++token) {
    const KeyRange seen = keys_of(source, token);
    if (seen.begin < seen.end) keys = {std::min(keys.begin, seen.begin), std::max(keys.end, seen.end)};
  }
  return keys;
}

bool can_stream(const Source& source, const PageCodec& codec, int64_t queries) {
  const auto* pages = std::get_if<RowPages>(&source.pages);
  if (pages == nullptr || source.indices || queries > kMaxStreamedRows || codec.stream_tile == nullptr)
    return false;
  const auto is_plain = [&](const Channels& channels) {
    const DType dtype = channels.codes.dtype;
    return channels && !channels.scales && (dtype == DType::bf16 || dtype == DType::f16) &&
           dtype == pages->key.codes.dtype && channels.width() % kPanelColumns == 0;
  };
  return is_plain(pages->key) && is_plain(pages->value) && !pages->key_rope &&
         pages->value.width() <= kMaxStreamedWidth;
}

KeyTiles::KeyTiles(Context& context, const Source& source, const BlockLayout& layout)
    : codec_(context.codec_for(source)),
      source_(source),
      packed_(std::get_if<PackedPages>(&source.pages)),
      layout_(layout) {
  if (packed_ != nullptr) return;
  if (source.indices) used_indices_ = context.scratch.array<int32_t>(source.indices.shape[1]);
  tile_ = context.scratch.array<Word>(kTileBlocks * layout.size);
  widened_ = context.scratch.array<float>(kBlockRows * widened_stride(layout));
}

void KeyTiles::start(const KeySpan& span, const KeySpan& following) {
  span_ = span;
  following_ = following;
  if (packed_ != nullptr) next_blocks_ = find_blocks(span, span.keys.begin / kTileKeys * kTileKeys);
  if (!source_.indices) return;
  const int32_t* list = source_.indices.at<int32_t>(span.token);
  std::copy_if(list, list + source_.indices.shape[1], used_indices_, [](int32_t row) { return row >= 0; });
}

void KeyTiles::load(int64_t first) {
  if (packed_ != nullptr) {
    blocks_ = next_blocks_;
    next_blocks_ = first + kTileKeys < span_.keys.end ? find_blocks(span_, first + kTileKeys)
                                                      : find_blocks(following_, following_.keys.begin);
    return;
  }
  const int64_t begin = std::max<int64_t>(first, span_.keys.begin / kBlockRows * kBlockRows);
  const int64_t end = std::min(first + kTileKeys, round_up(span_.keys.end, kBlockRows));
  Word* const start = span_.packed != nullptr
                          ? span_.packed + (begin - span_.packed_from) / kBlockRows * layout_.size
                          : tile_;
  if (span_.packed == nullptr) pack(begin, end, start);
  for (int64_t i = 0; i < kTileBlocks; ++i)
    blocks_[i] =
        start + (std::clamp(first + i * kBlockRows, begin, end - 1) - begin) / kBlockRows * layout_.size;
}

// Blocks outside the span are never looked up: the nearest one inside stands in for them.
Blocks KeyTiles::find_blocks(const KeySpan& span, int64_t first) const {
  Blocks blocks{};
  const Word* page = nullptr;
  int64_t page_begin = -packed_->page_rows;
  for (int64_t i = 0; i < kTileBlocks; ++i) {
    const int64_t row = std::clamp<int64_t>(first + i * kBlockRows, span.keys.begin, span.keys.end - 1);
    if (row >= page_begin + packed_->page_rows) {
      page_begin = row / packed_->page_rows * packed_->page_rows;
      page = block_of(*packed_, source_.sequences, layout_, span.sequence, span.head, page_begin);
    }
    blocks[i] = page + (row - page_begin) / kBlockRows * layout_.size;
  }
  return blocks;
}

void KeyTiles::find_rows(int64_t first, StreamedRows& rows) const {
  const auto& pages = std::get<RowPages>(source_.pages);
  rows.dtype = pages.key.codes.dtype;
  rows.key_head_bytes = pages.key.codes.strides[2] * size_of(rows.dtype);
  rows.value_head_bytes = pages.value.codes.strides[2] * size_of(rows.dtype);
  list_rows(pages.key.codes, span_, first, rows.keys);
  list_rows(pages.value.codes, span_, first, rows.values);
  const bool goes_on = first + kTileKeys < span_.keys.end;
  list_rows(pages.key.codes, goes_on ? span_ : following_,
            goes_on ? first + kTileKeys : following_.keys.begin / kTileKeys * kTileKeys, rows.next_keys);
}

// The nearest row inside the span stands in for those outside.
void KeyTiles::list_rows(const Tensor& codes, const KeySpan& span, int64_t first,
                         const std::byte** rows) const {
  const int32_t* table = source_.sequences.block_table.at<int32_t>(span.sequence);
  const int64_t page_rows = codes.shape[1];
  const int64_t stride = codes.strides[1] * size_of(codes.dtype);
  const int64_t begin = std::max<int64_t>(first, span.keys.begin) - first;
  const int64_t end = std::min<int64_t>(first + kTileKeys, span.keys.end) - first;
  for (int64_t i = begin, page = (first + begin) / page_rows; i < end; ++page) {
    const std::byte* start = codes.address(table[page], 0, span.head);
    const int64_t page_begin = page * page_rows - first;
    for (const int64_t stop = std::min(end, page_begin + page_rows); i < stop; ++i)
      rows[i] = start + (i - page_begin) * stride;
  }
  std::fill(rows, rows + begin, rows[begin]);
  std::fill(rows + end, rows + kTileKeys, rows[end - 1]);
}

// The nearest row inside the span stands in for those outside.
void KeyTiles::pack(int64_t begin, int64_t end, Word* out) {
  const auto& pages = std::get<RowPages>(source_.pages);
  const int64_t count = end - begin + kPrefetchRows;

  RowSlot places[kPlaces];
  const int32_t* table = source_.sequences.block_table.at<int32_t>(span_.sequence);
  const auto page_rows = static_cast<uint32_t>(pages.page_rows());
  for (int64_t i = 0; i < count; ++i) {
    const auto key =
        static_cast<uint32_t>(std::clamp<int64_t>(begin + i, span_.keys.begin, span_.keys.end - 1));
    const uint32_t row = used_indices_ != nullptr ? used_indices_[key] : key;
    places[i] = {table[row / page_rows], row % page_rows};
  }

  const std::byte* addresses[3][2 * kPlaces];
  BlockPacking packing{
      .layout = layout_, .blocks = (end - begin) / kBlockRows, .widened = widened_, .out = out};
  locate(pages.key, places, count, packing.key, addresses[0]);
  locate(pages.key_rope, places, count, packing.key_rope, addresses[1]);
  locate(pages.value, places, count, packing.value, addresses[2]);
  codec_.pack_blocks(packing);
}

void KeyTiles::locate(const Channels& channels, const RowSlot* places, int64_t count, StoredRows& out,
                      const std::byte** addresses) const {
  if (!channels) return;
  const auto list = [&](const Tensor& tensor, const std::byte** into) {
    const std::byte* head = tensor.address(0, 0, span_.head);
    const int64_t page_bytes = tensor.strides[0] * size_of(tensor.dtype);
    const int64_t slot_bytes = tensor.strides[1] * size_of(tensor.dtype);
    for (int64_t i = 0; i < count; ++i)
      into[i] = head + places[i].page * page_bytes + places[i].slot * slot_bytes;
    return into;
  };
  out = stored_rows(channels);
  out.codes = list(channels.codes, addresses);
  if (channels.scales) out.scales = list(channels.scales, addresses + kPlaces);
}

}  // namespace farspan::cpu
