#include "cache/page_store.h"

#include <algorithm>
#include <cstring>

#include "core/error.h"
#include "platform/discard.h"
#include "platform/numa.h"

namespace farspan {

PageStore::PageStore(CacheLayout layout, const PageManagerOptions& size, const TierSizes& tiers,
                     const Placement& placement)
    : layout_(std::move(layout)),
      device_(placement.device),
      growth_(placement.growth),
      slots_(size.state.max_slots),
      states_(slots_ * layout_.slot_bytes),
      slot_has_memory_(slots_) {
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
    if (placement.spans_nodes) use_small_pages({starts.back(), static_cast<size_t>(memory_.back().size())});
    pages_.push_back(track.pages(starts.back(), count));
  }
  starts.push_back(states_.data());
  if (placement.spans_nodes) use_small_pages({states_.data(), static_cast<size_t>(states_.size())});
  if (disk != nullptr) tiers_ = std::make_unique<Tiers>(layout_, tiers, starts, *disk, growth_);
  if (placement.slots > 0)
    offload_ = std::make_unique<Offload>(layout_, *device_, placement.slots, tiers_.get());
}

int64_t PageStore::bytes_in_use(const PageManager& page_manager) const {
  int64_t bytes = tiers_ ? tiers_->bytes_in_use() : page_manager.pages_in_use() * layout_.page_bytes;
  for (size_t pool = 0; pool < layout_.windows.size(); ++pool)
    bytes += page_manager.windows().pages_in_use(pool) * layout_.window_page_bytes[pool];
  return bytes + page_manager.states().slots_in_use() * layout_.slot_bytes;
}

int64_t PageStore::bytes_on_device(const PageManager& page_manager) const {
  if (offload_) return offload_->device_bytes();
  return is_on_device() ? bytes_in_use(page_manager) : 0;
}

// The pages that a step writes are the last of each sequence.
void PageStore::take_memory(const Batch& batch) {
  std::vector<PageId> fresh;
  for (size_t sequence = 0; sequence + 1 < batch.query_starts.size(); ++sequence) {
    const int64_t first = batch.positions[batch.query_starts[sequence]] / layout_.page_tokens;
    const int64_t last = batch.positions[batch.query_starts[sequence + 1] - 1] / layout_.page_tokens;
    for (int64_t index = first; index <= last; ++index) {
      const PageId page = batch.block_table[sequence * batch.table_width + index];
      if (page >= std::ssize(has_memory_)) has_memory_.resize(page + 1);
      if (!has_memory_[page]) fresh.push_back(page);
    }
  }
  if (!growth_->take(std::ssize(fresh) * layout_.page_bytes))
    throw NoRoom(growth_->shortage() + "; free some, or set kv_dir to a folder for the rest");
  for (const PageId page : fresh) has_memory_[page] = true;

  // The page manager has checked that there is memory for new slots, so here they are only counted.
  const auto count = [&](SlotId slot) {
    if (slot < 0 || slot_has_memory_[slot]) return;
    growth_->take(layout_.slot_bytes);
    slot_has_memory_[slot] = true;
  };
  for (const StateMove& move : batch.states.moves) count(move.to);
  std::ranges::for_each(batch.states.snapshots, count);
}

void PageStore::copy(std::span<const PageCopy> copies) {
  for (const PageCopy& copy : copies) {
    if (growth_ == nullptr || (copy.to < std::ssize(has_memory_) && has_memory_[copy.to])) continue;
    growth_->take(layout_.page_bytes);  // A promised copy is made even if this refuses.
    has_memory_.resize(std::max<size_t>(has_memory_.size(), copy.to + 1));
    has_memory_[copy.to] = true;
  }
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

void PageStore::discard(const Discards& discards) {
  for (const PageId page : discards.pages) {
    if (page < std::ssize(has_memory_)) has_memory_[page] = false;
    for (size_t track = 0; track < memory_.size(); ++track) {
      const int64_t bytes = layout_.tracks[track].page_bytes;
      discard_memory({memory_[track].data() + page * bytes, static_cast<size_t>(bytes)});
    }
  }
  for (const SlotId slot : discards.slots) {
    slot_has_memory_[slot] = false;
    discard_memory({states_.data() + slot * layout_.slot_bytes, static_cast<size_t>(layout_.slot_bytes)});
  }
}

std::vector<States> PageStore::states(const Batch& batch, KeepIntegers keep) const {
  if (layout_.states.empty()) return {};
  std::vector<int32_t> moves;
  for (const auto& [from, accepted, to, drafts] : batch.states.moves)
    moves.insert(moves.end(), {from, accepted, to, drafts});
  const Tensor starts = keep(batch.query_starts, {std::ssize(batch.query_starts)});
  const Tensor kept_moves = keep(moves, {std::ssize(batch.states.moves), 4});
  const Tensor snapshots = keep(batch.states.snapshots, {std::ssize(batch.tokens)});
  std::vector<States> tracks;
  tracks.reserve(layout_.states.size());
  for (const auto& [spec, offset] : layout_.states) {
    const Tensor slots{states_.data() + offset,
                       DType::f32,
                       {slots_, spec.values + layout_.slot_drafts * spec.draft_values},
                       {layout_.slot_bytes / size_of(DType::f32), 1}};
    tracks.push_back({slots, starts, kept_moves, snapshots});
  }
  return tracks;
}

void PageStore::run_step(Ops& ops, const Batch& batch, KeepIntegers keep,
                         FunctionRef<void(std::span<TrackHandle>)> body) {
  try {
    if (tiers_) tiers_->begin_step(batch);
    if (!tiers_ && growth_ != nullptr) take_memory(batch);
    if (offload_) offload_->begin_step(batch, [&](size_t track) { return tiers_->table_of(track); });
    std::vector<TrackHandle> tracks = handles(ops, batch, keep);
    body(tracks);
    if (offload_) offload_->end_step();
  } catch (...) {
    if (tiers_) tiers_->abandon_step();
    if (device_ != nullptr) offload_ ? offload_->end_step() : device_->wait();
    throw;
  }
}

std::vector<TrackHandle> PageStore::handles(Ops& ops, const Batch& batch, KeepIntegers keep) const {
  std::vector<TrackMetadata> metadata = metadata_of(batch, layout_, keep);
  std::vector<TrackHandle> handles;
  handles.reserve(pages_.size());
  for (size_t index = 0; index < pages_.size(); ++index) {
    const TrackLayout& track = layout_.tracks[index];
    TrackReader* reader = offload_.get();
    if (tiers_ && !track.pool) {
      Tensor& table = metadata[index].sequences.block_table = tiers_->table_of(index);
      if (offload_) table = keep(std::span(table.at<int32_t>(), table.shape.elements()), table.shape);
      if (!offload_) reader = tiers_.get();
    }
    handles.emplace_back(ops, track.spec, pages_[index], metadata[index], reader, index);
  }
  return handles;
}

}  // namespace farspan
