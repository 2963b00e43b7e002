#include "cache/store.h"

#include <cstring>

namespace farspan {

int64_t Store::page_bytes(const Backend& backend, std::span<const TrackSpec> tracks, int64_t page_tokens) {
  int64_t bytes = 0;
  for (const TrackSpec& track : tracks) bytes += backend.page_bytes(track, page_tokens);
  return bytes;
}

Store::Store(const Backend& backend, std::span<const TrackSpec> tracks, const LedgerOptions& size) {
  for (const TrackSpec& track : tracks) {
    const int64_t bytes = backend.page_bytes(track, size.page_tokens);
    std::byte* data = memory_.emplace_back(size.pages * bytes).data();
    tracks_.push_back({.spec = track, .data = data, .page_rows = size.page_tokens, .page_bytes = bytes});
  }
}

void Store::copy(std::span<const PageCopy> copies) {
  for (const PackedPages& track : tracks_) {
    for (const auto [from, to] : copies) {
      std::memcpy(track.data + to * track.page_bytes, track.data + from * track.page_bytes, track.page_bytes);
    }
  }
}

std::vector<TrackHandle> Store::handles(Ops& ops, const Batch& batch) const {
  std::vector<int32_t> causal;
  causal.reserve(2 * batch.positions.size());
  for (const int32_t position : batch.positions) causal.insert(causal.end(), {0, position + 1});

  const Tensor ranges = ops.integers(causal, {std::ssize(batch.positions), 2});
  const Tensor rows = ops.integers(batch.positions);
  const Sequences sequences{.query_starts = ops.integers(batch.query_starts),
                            .block_table = ops.integers(
                                batch.block_table, {std::ssize(batch.query_starts) - 1, batch.table_width})};

  std::vector<TrackHandle> handles;
  handles.reserve(tracks_.size());
  for (const PackedPages& pages : tracks_) handles.emplace_back(ops, Source{pages, sequences, ranges}, rows);
  return handles;
}

}  // namespace farspan
