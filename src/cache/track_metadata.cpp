#include "cache/track_metadata.h"

#include <map>

namespace farspan {
namespace {

static_assert(kWindowAlignment % kSegmentKeys == 0 && kWindowAlignment % kMaxRatio == 0);

Tensor kept(KeepIntegers keep, std::span<const int32_t> values) { return keep(values, {std::ssize(values)}); }

bool is_padding(const Batch& batch, size_t sequence) {
  return batch.block_table[sequence * batch.table_width] < 0;
}

TrackMetadata metadata_at_ratio(KeepIntegers keep, const Batch& batch, const Sequences& sequences,
                                int32_t ratio) {
  std::vector<int32_t> ranges;
  std::vector<int32_t> rows;
  std::vector<int32_t> starts;
  for (size_t sequence = 0; sequence + 1 < batch.query_starts.size(); ++sequence) {
    const bool pads = is_padding(batch, sequence);
    for (int32_t token = batch.query_starts[sequence]; token < batch.query_starts[sequence + 1]; ++token) {
      const int32_t position = batch.positions[token];
      ranges.insert(ranges.end(), {0, pads ? 0 : (position + 1) / ratio});
      rows.push_back(!pads && (position + 1) % ratio == 0 ? position / ratio : -1);
      starts.push_back(position / ratio * ratio);
    }
  }
  return {sequences, kept(keep, ranges).split_last(2), kept(keep, rows), kept(keep, starts)};
}

TrackMetadata metadata_in_window(KeepIntegers keep, const Batch& batch, const Tensor& query_starts,
                                 const Window& window, const WindowTable& table) {
  const int64_t page_rows = window_page_rows(window);
  std::vector<int32_t> ranges;
  std::vector<int32_t> rows;
  for (size_t sequence = 0; sequence < table.first_rows.size(); ++sequence) {
    // A compressor takes the step's own rows from its activations.
    const bool sees_nothing = is_padding(batch, sequence) && !window.pooled;
    for (int32_t token = batch.query_starts[sequence]; token < batch.query_starts[sequence + 1]; ++token) {
      const int32_t first =
          static_cast<int32_t>(window.first_row(batch.positions[token])) - table.first_rows[sequence];
      const int32_t row = batch.positions[token] - table.first_rows[sequence];
      ranges.insert(ranges.end(), {first, sees_nothing ? first : row + 1});
      const int64_t index = row / page_rows;
      rows.push_back(index < table.width && table.pages[sequence * table.width + index] >= 0 ? row : -1);
    }
  }
  return {{query_starts, keep(table.pages, {std::ssize(table.first_rows), table.width})},
          kept(keep, ranges).split_last(2),
          kept(keep, rows),
          kept(keep, batch.positions)};
}

}  // namespace

std::vector<TrackMetadata> metadata_of(const Batch& batch, const CacheLayout& layout, KeepIntegers keep) {
  const Sequences sequences{kept(keep, batch.query_starts),
                            keep(batch.block_table, {std::ssize(batch.query_starts) - 1, batch.table_width})};
  std::vector<TrackMetadata> by_pool;
  by_pool.reserve(layout.windows.size());
  for (const Window& window : layout.windows)
    by_pool.push_back(
        metadata_in_window(keep, batch, sequences.query_starts, window, batch.windows[by_pool.size()]));

  std::map<int64_t, TrackMetadata> by_ratio;
  std::vector<TrackMetadata> by_track;
  by_track.reserve(layout.tracks.size());
  for (const TrackLayout& track : layout.tracks) {
    const int64_t ratio = track.spec.ratio;
    if (!by_ratio.contains(ratio))
      by_ratio[ratio] = metadata_at_ratio(keep, batch, sequences, static_cast<int32_t>(ratio));
    by_track.push_back(track.pool ? by_pool[*track.pool] : by_ratio[ratio]);
  }
  return by_track;
}

}  // namespace farspan
