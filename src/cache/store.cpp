#include "cache/store.h"

#include <cstring>
#include <map>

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

Store::Store(const CacheLayout& layout, const LedgerOptions& size, const TierSizes& tiers, DiskTier* disk)
    : layout_(layout) {
  std::vector<std::byte*> starts;
  for (const TrackLayout& track : layout.tracks) {
    const int64_t paged = disk != nullptr ? tiers.slots_of(track) + tiers.hot_pages_of(track) : size.pages;
    const int64_t count = track.pool ? size.window_pages(*track.pool) : paged;
    starts.push_back(memory_.emplace_back(count * track.page_bytes).data());
    pages_.push_back(track.pages(starts.back(), count));
  }
  if (disk != nullptr) tiers_ = std::make_unique<Tiers>(layout, tiers, starts, *disk);
}

int64_t Store::bytes_in_memory(const Ledger& ledger) const {
  int64_t bytes = tiers_ ? tiers_->bytes_in_use() : ledger.pages_in_use() * layout_.page_bytes;
  for (size_t pool = 0; pool < layout_.windows.size(); ++pool)
    bytes += ledger.windows().pages_in_use(pool) * layout_.window_page_bytes[pool];
  return bytes;
}

void Store::copy(std::span<const PageCopy> copies) {
  for (size_t track = 0; track < memory_.size(); ++track) {
    if (layout_.tracks[track].pool) continue;
    const int64_t bytes = layout_.tracks[track].page_bytes;
    std::byte* data = memory_[track].data();
    for (const auto [from, to] : copies) std::memcpy(data + to * bytes, data + from * bytes, bytes);
  }
}

void Store::run_step(Ops& ops, const Batch& batch, FunctionRef<void(std::span<TrackHandle>)> body) {
  try {
    if (tiers_) tiers_->begin_step(batch);
    std::vector<TrackHandle> tracks = handles(ops, batch);
    body(tracks);
  } catch (...) {
    if (tiers_) tiers_->abandon_step();
    throw;
  }
}

std::vector<TrackHandle> Store::handles(Ops& ops, const Batch& batch) const {
  std::vector<TrackPlaces> by_pool;
  by_pool.reserve(layout_.windows.size());
  for (const Window& window : layout_.windows)
    by_pool.push_back(places_in_window(ops, batch, window, batch.windows[by_pool.size()]));
  std::map<int64_t, TrackPlaces> by_ratio;
  const Sequences sequences = sequences_of(ops, batch, batch.block_table, batch.table_width);

  std::vector<TrackHandle> handles;
  handles.reserve(pages_.size());
  for (size_t index = 0; index < pages_.size(); ++index) {
    const TrackLayout& track = layout_.tracks[index];
    const int64_t ratio = track.spec.ratio;
    if (!by_ratio.contains(ratio))
      by_ratio[ratio] = places_at_ratio(ops, batch, sequences, static_cast<int32_t>(ratio));
    TrackPlaces places = track.pool ? by_pool[*track.pool] : by_ratio[ratio];
    Tiers* reader = track.pool ? nullptr : tiers_.get();
    if (reader != nullptr) places.sequences.block_table = reader->table_of(index);
    handles.emplace_back(ops, track.spec, pages_[index], places, reader, index);
  }
  return handles;
}

}  // namespace farspan
