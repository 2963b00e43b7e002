#include "cache/store.h"

#include <cstring>

namespace farspan {
namespace {

static_assert(kWindowAlignment % kSegmentKeys == 0 && kWindowAlignment % kLargestRatio == 0);

Sequences sequences_of(Ops& ops, const Batch& batch, std::span<const PageId> table, int64_t width) {
  return {ops.integers(batch.query_starts), ops.integers(table, {std::ssize(batch.query_starts) - 1, width})};
}

TrackPlaces places_at_ratio(Ops& ops, const Batch& batch, const Sequences& sequences, int32_t ratio) {
  std::vector<int32_t> ranges;
  std::vector<int32_t> rows;
  std::vector<int32_t> starts;
  for (const int32_t position : batch.positions) {
    ranges.insert(ranges.end(), {0, (position + 1) / ratio});
    rows.push_back((position + 1) % ratio == 0 ? position / ratio : -1);
    starts.push_back(position / ratio * ratio);
  }
  return {sequences, ops.integers(ranges).split_last(2), ops.integers(rows), ops.integers(starts)};
}

TrackPlaces places_in_window(Ops& ops, const Batch& batch, const Window& window, const WindowTable& table) {
  const int64_t page_rows = window_page_rows(window);
  std::vector<int32_t> ranges;
  std::vector<int32_t> rows;
  for (size_t sequence = 0; sequence < table.first_rows.size(); ++sequence) {
    for (int32_t token = batch.query_starts[sequence]; token < batch.query_starts[sequence + 1]; ++token) {
      const int32_t first =
          static_cast<int32_t>(window.first_row(batch.positions[token])) - table.first_rows[sequence];
      const int32_t row = batch.positions[token] - table.first_rows[sequence];
      ranges.insert(ranges.end(), {first, row + 1});
      rows.push_back(table.pages[sequence * table.width + row / page_rows] >= 0 ? row : -1);
    }
  }
  return {sequences_of(ops, batch, table.pages, table.width), ops.integers(ranges).split_last(2),
          ops.integers(rows), ops.integers(batch.positions)};
}

}  // namespace

Store::Store(const CacheLayout& layout, const LedgerOptions& size) : layout_(layout) {
  for (const TrackLayout& track : layout.tracks) {
    const int64_t count = track.pool ? size.window_pages(*track.pool) : size.pages;
    pages_.push_back(track.pages(memory_.emplace_back(count * track.page_bytes).data(), count));
  }
}

void Store::copy(std::span<const PageCopy> copies) {
  for (size_t track = 0; track < memory_.size(); ++track) {
    if (layout_.tracks[track].pool) continue;
    const int64_t bytes = layout_.tracks[track].page_bytes;
    std::byte* data = memory_[track].data();
    for (const auto [from, to] : copies) std::memcpy(data + to * bytes, data + from * bytes, bytes);
  }
}

std::vector<TrackHandle> Store::handles(Ops& ops, const Batch& batch) {
  by_ratio_.clear();
  by_pool_.clear();
  for (size_t pool = 0; pool < layout_.windows.size(); ++pool) {
    by_pool_.push_back(places_in_window(ops, batch, layout_.windows[pool], batch.windows[pool]));
  }
  const Sequences sequences = sequences_of(ops, batch, batch.block_table, batch.table_width);

  std::vector<TrackHandle> handles;
  handles.reserve(pages_.size());
  for (const TrackLayout& track : layout_.tracks) {
    const int64_t ratio = track.spec.ratio;
    if (!by_ratio_.contains(ratio))
      by_ratio_[ratio] = places_at_ratio(ops, batch, sequences, static_cast<int32_t>(ratio));
    handles.emplace_back(ops, track.spec, pages_[handles.size()],
                         track.pool ? by_pool_[*track.pool] : by_ratio_[ratio]);
  }
  return handles;
}

}  // namespace farspan
