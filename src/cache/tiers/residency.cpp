#include "cache/tiers/residency.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <map>
#include <utility>

#include "core/error.h"

namespace farspan {
namespace {

bool ends_extent(const PageContents& page) {
  return (page.position / kDiskPageTokens + 1) % kExtentPages == 0;
}

}  // namespace

int32_t Residency::Track::take(PageId page) {
  if (free.empty()) {
    free.push_back(static_cast<int32_t>(page_in.size()));
    page_in.push_back(-1);
  }
  const int32_t slot = slot_of[page] = free.back();
  free.pop_back();
  page_in[slot] = page;
  return slot;
}

void Residency::Track::drop(PageId page) {
  const int32_t slot = std::exchange(slot_of[page], -1);
  if (slot < 0) return;
  page_in[slot] = -1;
  free.push_back(slot);
}

Residency::Residency(const CacheLayout& layout, const TierSizes& sizes, std::span<std::byte* const> memory,
                     DiskTier& disk, CacheGrowth* growth)
    : layout_(layout), disk_(disk), growth_(growth), states_(memory.back()) {
  for (const TrackLayout& track : layout.tracks) {
    tracks_.push_back({memory[tracks_.size()], track.page_bytes, track.pool ? 0 : sizes.slots_of(track)});
  }
}

Residency::~Residency() {
  try {
    write_all();
    for (Page& page : pages_) unpin(page);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a later request only misses
  }
}

Residency::Page& Residency::page_at(PageId page) {
  if (page >= std::ssize(pages_)) {
    pages_.resize(page + 1);
    for (Track& track : tracks_) track.slot_of.resize(page + 1, -1);
  }
  return pages_[page];
}

void Residency::name(PageId page, const PageContents& contents, const DiskPage& copy) {
  Page& named = page_at(page);
  named.contents = contents;
  named.copy = copy;
  named.serial = ++last_serial_;
}

std::pair<PageContents, DiskPage> Residency::look_up(const NextUnit& next, bool shared) {
  const Page* previous = next.previous < 0 ? nullptr : &pages_[next.previous];
  const PageContents contents = disk_.contents_after(previous != nullptr ? &previous->contents : nullptr,
                                                     next.tokens, shared, next.salt);
  return {contents, disk_.find(previous != nullptr ? previous->copy : DiskPage{}, contents)};
}

void Residency::seal(PageId page, const NextUnit& next, bool shared) {
  const auto [contents, copy] = look_up(next, shared);
  name(page, contents, copy);
  if (pages_[page].copy.run) return;
  dirty_.insert(page);
  if (shared) due_.insert(page);
}

// A sequence releases its last page first, so a prefix is evicted from its end.
void Residency::set_held(PageId page, bool held) {
  Page& state = page_at(page);
  state.held = held;
  if (held) return;
  state.used = next_time();
  if (state.copy.run && !layout_.windows.empty()) disk_.touch_snapshot(state.contents, state.used);
  if (state.copy.run && state.copy.index == 0) disk_.folder().touch(state.copy.run->name, state.used);
  unpin(state);
  if (state.contents.shared && !state.writing && dirty_.contains(page)) due_.insert(page);
}

void Residency::forget(PageId page) {
  if (page_at(page).writing) finish_writing();
  unpin(pages_[page]);
  drop_slots(page);
  pages_[page] = {};
}

void Residency::adopt(PageId page, const NextUnit& next) {
  const auto [contents, copy] = look_up(next, true);
  name(page, contents, copy);
}

PageId Residency::recall(const NextUnit& next, FunctionRef<PageId()> allocate) {
  const auto [contents, copy] = look_up(next, true);
  if (!copy.run) return -1;
  const PageId page = allocate();
  name(page, contents, copy);
  return page;
}

DiskTier::SnapshotPages Residency::memory_of(const SnapshotPlace& snapshot) const {
  DiskTier::SnapshotPages memory;
  for (size_t track = 0; track < tracks_.size(); ++track) {
    if (const std::optional<size_t> pool = layout_.tracks[track].pool) {
      for (const auto& [index, page] : snapshot.windows[*pool])
        memory.emplace_back(address(track, page), tracks_[track].page_bytes);
    }
  }
  for (const StateLayout& state : layout_.states) {
    memory.emplace_back(states_ + snapshot.state * layout_.slot_bytes + state.offset,
                        state.spec.values * sizeof(float));
  }
  return memory;
}

void Residency::save_snapshot(PageId page, const SnapshotPlace& snapshot) {
  disk_.store_snapshot(pages_[page].contents, memory_of(snapshot));
}

bool Residency::load_snapshot(PageId page, const SnapshotPlace& snapshot) {
  return disk_.read_snapshot(pages_[page].contents, memory_of(snapshot));
}

void Residency::unpin(Page& page) {
  if (std::exchange(page.pinned, false)) disk_.folder().unpin(page.copy.run->name);
}

void Residency::drop_slots(PageId page) {
  for (Track& track : tracks_) track.drop(page);
  dirty_.erase(page);
  due_.erase(page);
}

void Residency::lose_copy(PageId page) {
  unpin(pages_[page]);
  pages_[page].copy = {};
  if (std::ranges::any_of(tracks_,
                          [&](const Track& track) { return track.capacity > 0 && track.slot_of[page] < 0; }))
    return drop_slots(page);
  dirty_.insert(page);
  if (pages_[page].contents.shared) due_.insert(page);
}

void Residency::give_up_on(const DamagedRun& damage) {
  disk_.discard(damage.run->name, damage.run->seed, damage.code());
  std::vector<PageId> lost;
  for (PageId page = 0; page < std::ssize(pages_); ++page) {
    const RunFile* run = pages_[page].copy.run.get();
    if (run == nullptr || run->name != damage.run->name || run->seed != damage.run->seed) continue;
    lose_copy(page);
    if (!dirty_.contains(page)) lost.push_back(page);
  }
  throw PagesLost(std::move(lost));
}

void Residency::prepare(std::span<const PageId> table) {
  fresh_.clear();
  memory_is_short_ = false;
  if (writer_.valid() && writer_.wait_for(std::chrono::seconds(0)) != std::future_status::timeout)
    finish_writing();
  const auto paged = std::ranges::find_if(tracks_, [](const Track& track) { return track.capacity > 0; });
  std::vector<PageId> lost;
  for (const PageId id : table) {
    if (id < 0) continue;
    Page& page = pages_[id];
    if (page.copy.run && !page.pinned) {
      page.pinned = true;
      disk_.folder().pin(page.copy.run->name);
      if (disk_.is_gone(*page.copy.run)) lose_copy(id);
    }
    if (page.serial > 0 && !page.copy.run && !dirty_.contains(id)) lost.push_back(id);
    if (page.serial == 0 && paged != tracks_.end() && paged->slot_of[id] < 0) fresh_.push_back(id);
  }
  if (!lost.empty()) throw PagesLost(std::move(lost));

  make_room(std::ssize(fresh_));
  for (Track& track : tracks_) {
    for (size_t i = 0; i < fresh_.size() && track.capacity > 0; ++i) track.take(fresh_[i]);
  }
}

void Residency::undo_prepare() {
  for (const PageId page : fresh_) drop_slots(page);
}

bool Residency::take_memory(int64_t bytes) {
  memory_is_short_ = memory_is_short_ || (growth_ != nullptr && !growth_->take(bytes));
  return !memory_is_short_;
}

// Idle pages are evicted first. Then go the earliest pages of a sequence, which have also left any sliding
// window.
void Residency::evict(Track& track, int64_t count, bool held_too) {
  while (track.room() < count && track.granted < track.capacity && take_memory(track.page_bytes))
    ++track.granted;
  const int64_t missing = count - track.room();
  if (missing <= 0) return;
  std::vector<PageId> stored;
  for (const PageId page : track.page_in) {
    if (page >= 0 && pages_[page].copy.run && (held_too || !pages_[page].held)) stored.push_back(page);
  }
  const auto end = stored.begin() + std::min(missing, std::ssize(stored));
  std::ranges::nth_element(stored, end, {}, [&](PageId id) {
    const Page& page = pages_[id];
    return std::pair(page.held, page.held ? page.contents.position : page.used);
  });
  std::for_each(stored.begin(), end, [&](PageId page) { track.drop(page); });
}

void Residency::make_room(int64_t count) {
  const auto has_room = [&] {
    bool enough = true;
    for (Track& track : tracks_) {
      if (track.capacity == 0) continue;
      evict(track, count, true);
      enough &= track.room() >= count;
    }
    return enough;
  };
  if (has_room()) return;
  finish_writing();
  if (has_room()) return;

  // Idle pages whose write has failed before are not worth waiting for.
  std::set<PageId> wanted = due_;
  std::vector<PageId> idle;
  for (const PageId page : dirty_) pages_[page].held ? void(wanted.insert(page)) : idle.push_back(page);
  start_writing(chains_of(wanted));
  finish_writing();
  std::ranges::sort(idle, {}, [&](PageId page) { return pages_[page].used; });
  for (auto next = idle.begin(); !has_room(); ++next) {
    if (next == idle.end()) {
      const bool all_written = std::ranges::none_of(dirty_, [&](PageId page) { return pages_[page].held; });
      throw NoRoom(memory_is_short_ && all_written ? growth_->shortage() + "; free some" : disk_.why_full());
    }
    if (dirty_.contains(*next)) drop_slots(*next);
  }
}

void Residency::offer(size_t track, PageId page, const std::byte* contents) {
  Track& slots = tracks_[track];
  if (slots.slot_of[page] < 0 && slots.room() > 0)
    std::memcpy(address(track, slots.take(page)), contents, slots.page_bytes);
}

int64_t Residency::bytes_in_use() const {
  int64_t bytes = 0;
  for (const Track& track : tracks_) bytes += (track.granted - track.room()) * track.page_bytes;
  return bytes;
}

// A chain comes before those that branch from it.
std::vector<Residency::Chain> Residency::chains_of(const std::set<PageId>& pages) const {
  std::vector<PageId> in_order(pages.begin(), pages.end());
  std::ranges::stable_sort(in_order, {}, [&](PageId page) { return pages_[page].contents.position; });
  std::vector<Chain> chains;
  std::map<std::pair<Digest, bool>, size_t> by_end;
  for (const PageId page : in_order) {
    const PageContents& contents = pages_[page].contents;
    const auto continued = by_end.extract({contents.parent, contents.shared});
    const size_t chain = continued ? continued.mapped() : chains.size();
    if (!continued) chains.emplace_back();
    chains[chain].push_back(page);
    if (!ends_extent(contents)) by_end[{contents.digest, contents.shared}] = chain;
  }
  return chains;
}

void Residency::start_writing(std::vector<Chain> chains) {
  if (chains.empty()) return;
  struct Job {
    Chain pages;
    int64_t used = 0;
    std::vector<PageContents> contents{};
    std::vector<std::vector<std::byte*>> memory{};
  };
  std::vector<Job> jobs;
  for (const Chain& chain : chains) {
    Job& job = jobs.emplace_back(Job{chain, pages_[chain[0]].held ? next_time() : pages_[chain[0]].used});
    for (const PageId page : chain) {
      job.contents.push_back(pages_[page].contents);
      std::vector<std::byte*>& memory = job.memory.emplace_back(tracks_.size());
      for (size_t track = 0; track < tracks_.size(); ++track) {
        if (tracks_[track].capacity > 0) memory[track] = address(track, slot_of(track, page));
      }
    }
  }
  writer_ = std::async(kOnAThreadIfAny, [&disk = disk_, jobs = std::move(jobs)] {
    std::vector<Written> written;
    written.reserve(jobs.size());
    for (const Job& job : jobs)
      written.push_back({job.pages, disk.store(job.contents, job.memory, job.used)});
    return written;
  });
  for (const Chain& chain : chains) {
    for (const PageId page : chain) {
      pages_[page].writing = true;
      due_.erase(page);
    }
  }
}

void Residency::finish_writing() {
  if (!writer_.valid()) return;
  for (const auto& [chain, copies] : writer_.get()) {
    for (size_t i = 0; i < chain.size(); ++i) {
      Page& page = pages_[chain[i]];
      page.writing = false;
      if (i >= copies.size()) continue;
      dirty_.erase(chain[i]);
      page.copy = copies[i];
      page.pinned = true;
      if (page.copy.index == 0)
        disk_.folder().touch(page.copy.run->name, page.held ? next_time() : page.used);
      if (!page.held) unpin(page);
    }
  }
}

void Residency::write_due() {
  if (writer_.valid() && writer_.wait_for(std::chrono::seconds(0)) == std::future_status::timeout) return;
  finish_writing();
  std::vector<Chain> chains = chains_of(due_);
  // A chain that is still growing waits, and with it those that branch from it.
  std::set<Digest> waiting;
  std::erase_if(chains, [&](const Chain& chain) {
    const Page& last = pages_[chain.back()];
    if (!(last.held && !ends_extent(last.contents)) && !waiting.contains(pages_[chain[0]].contents.parent))
      return false;
    for (const PageId page : chain) waiting.insert(pages_[page].contents.digest);
    return true;
  });
  start_writing(std::move(chains));
}

void Residency::write_all() {
  finish_writing();
  start_writing(chains_of(due_));
  finish_writing();
  disk_.restore_set_aside();
}

}  // namespace farspan
