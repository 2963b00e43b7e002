#include "cache/tiers/tiers.h"

namespace farspan {

Tiers::Tiers(const CacheLayout& layout, const TierSizes& sizes, std::span<std::byte* const> memory,
             DiskTier& disk, CacheGrowth* growth)
    : layout_(layout),
      residency_(layout, sizes, memory, disk, growth),
      scans_(layout, sizes, residency_, disk),
      tables_(layout.tracks.size()) {
  for (size_t track = 0; track < layout.tracks.size(); ++track) {
    if (layout.tracks[track].spec.top_k > 0)
      hot_rows_.try_emplace(track, track, layout.tracks[track], sizes, residency_, disk);
  }
}

void Tiers::begin_step(const Batch& batch) {
  batch_ = &batch;
  residency_.prepare(batch.block_table);
  scans_.begin_step(batch);
  for (size_t track = 0; track < tables_.size(); ++track) {
    if (layout_.tracks[track].pool) continue;
    tables_[track].resize(batch.block_table.size());
    for (size_t row = 0; row < batch.block_table.size(); row += batch.table_width) {
      for (size_t i = row; i < row + batch.table_width && batch.block_table[i] >= 0; ++i)
        tables_[track][i] = residency_.slot_of(track, batch.block_table[i]);
    }
  }
}

void Tiers::abandon_step() {
  scans_.end_step();
  residency_.undo_prepare();
}

Tensor Tiers::table_of(size_t track) const {
  return Tensor::dense(tables_[track].data(), DType::i32,
                       {std::ssize(batch_->query_starts) - 1, batch_->table_width});
}

void Tiers::scan(size_t track, const Source& whole, FunctionRef<void(const Source&)> visit) {
  try {
    scans_.scan(track, whole, visit);
  } catch (const DamagedRun& damage) {
    residency_.give_up_on(damage);
  }
}

void Tiers::gather(size_t track, const Source& whole, VisitTokens visit) {
  try {
    hot_rows_.at(track).gather(*batch_, whole, visit);
  } catch (const DamagedRun& damage) {
    residency_.give_up_on(damage);
  }
}

int64_t Tiers::bytes_in_use() const {
  int64_t bytes = residency_.bytes_in_use() + scans_.bytes_in_use();
  for (const auto& [track, rows] : hot_rows_) bytes += rows.bytes_in_use();
  return bytes;
}

}  // namespace farspan
