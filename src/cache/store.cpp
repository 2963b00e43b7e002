#include "cache/store.h"

#include <cstring>

#include "cache/places.h"
#include "core/error.h"

namespace farspan {

Store::Store(CacheLayout layout, const LedgerOptions& size, const TierSizes& tiers,
             const Placement& placement)
    : layout_(std::move(layout)), device_(placement.device) {
  DiskTier* disk = placement.disk;
  Allocator* allocator = nullptr;
  if (device_ != nullptr) {
    FARSPAN_INVARIANT(disk == nullptr || placement.slots > 0);
    allocator = placement.slots > 0 ? &device_->pinned() : &device_->memory();
  }
  std::vector<std::byte*> starts;
  for (TrackLayout& track : layout_.tracks) {
    if (device_ != nullptr) track.spec.key_balance = device_->constant(track.spec.key_balance);
    const int64_t paged = disk != nullptr ? tiers.slots_of(track) + tiers.hot_pages_of(track) : size.pages;
    const int64_t count = track.pool ? size.window_pages(*track.pool) : paged;
    starts.push_back(memory_.emplace_back(count * track.page_bytes, allocator).data());
    pages_.push_back(track.pages(starts.back(), count));
  }
  if (disk != nullptr) tiers_ = std::make_unique<Tiers>(layout_, tiers, starts, *disk);
  if (placement.slots > 0)
    offload_ = std::make_unique<Offload>(layout_, *device_, placement.slots, tiers_.get());
}

int64_t Store::bytes_in_use(const Ledger& ledger) const {
  int64_t bytes = tiers_ ? tiers_->bytes_in_use() : ledger.pages_in_use() * layout_.page_bytes;
  for (size_t pool = 0; pool < layout_.windows.size(); ++pool)
    bytes += ledger.windows().pages_in_use(pool) * layout_.window_page_bytes[pool];
  return bytes;
}

int64_t Store::bytes_on_device(const Ledger& ledger) const {
  if (offload_) return offload_->device_bytes();
  return is_on_device() ? bytes_in_use(ledger) : 0;
}

void Store::copy(std::span<const PageCopy> copies) {
  for (size_t track = 0; track < memory_.size(); ++track) {
    if (layout_.tracks[track].pool) continue;
    const int64_t bytes = layout_.tracks[track].page_bytes;
    std::byte* data = memory_[track].data();
    for (const auto [from, to] : copies) {
      is_on_device() ? device_->copy(data + to * bytes, data + from * bytes, bytes)
                     : void(std::memcpy(data + to * bytes, data + from * bytes, bytes));
    }
  }
}

void Store::run_step(Ops& ops, const Batch& batch, FunctionRef<void(std::span<TrackHandle>)> body) {
  try {
    if (tiers_) tiers_->begin_step(batch);
    if (offload_) offload_->begin_step(batch, [&](size_t track) { return tiers_->table_of(track); });
    std::vector<TrackHandle> tracks = handles(ops, batch);
    body(tracks);
    if (device_ != nullptr) device_->wait();
  } catch (...) {
    if (tiers_) tiers_->abandon_step();
    if (device_ != nullptr) device_->wait();
    throw;
  }
}

std::vector<TrackHandle> Store::handles(Ops& ops, const Batch& batch) const {
  std::vector<TrackPlaces> places = places_of(
      batch, layout_,
      [&](std::span<const int32_t> values, const Shape& shape) { return ops.integers(values, shape); });
  std::vector<TrackHandle> handles;
  handles.reserve(pages_.size());
  for (size_t index = 0; index < pages_.size(); ++index) {
    const TrackLayout& track = layout_.tracks[index];
    TrackReader* reader = offload_.get();
    if (tiers_ && !track.pool) {
      Tensor& table = places[index].sequences.block_table = tiers_->table_of(index);
      if (offload_) table = ops.integers(std::span(table.at<int32_t>(), table.shape.elements()), table.shape);
      if (!offload_) reader = tiers_.get();
    }
    handles.emplace_back(ops, track.spec, pages_[index], places[index], reader, index);
  }
  return handles;
}

}  // namespace farspan
