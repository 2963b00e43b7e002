#include "cache/state_manager.h"

#include <algorithm>
#include <array>
#include <utility>

#include "core/error.h"
#include "core/integers.h"

namespace farspan {
namespace {

// A chat template rewrites the end of a prompt once the answer is history: at most so many tokens.
constexpr int64_t kGenerationPromptTokens = 16;
// Another question about the same document parts from a prompt at most so far before its end.
constexpr int64_t kQuestionTokens = 256;
// A snapshot serves well enough for a request that parts from it within so many tokens.
constexpr int64_t kNearTokens = 512;

// By SnapshotKind: how likely a request is to start there, beside a landmark.
constexpr std::array kChances{1.0, 1.0 / 64, 1.0 / 8, 1.0, 2.0};
// That chance halves once so many other requests have come.
constexpr double kPatience = 16;

}  // namespace

StateManager::StateManager(const StateOptions& options, int64_t reuse_tokens,
                           std::function<bool()> may_borrow)
    : options_(options), reuse_tokens_(reuse_tokens), may_borrow_(std::move(may_borrow)) {}

int64_t StateManager::pages_of(int64_t slots) const {
  return std::max<int64_t>(slots - options_.reserved_slots, 0) * options_.slot_pages;
}

bool StateManager::restore(uint64_t serial, int64_t position, FunctionRef<bool(SlotId)> fill) {
  if (!has_spare_slot()) {
    const uint64_t victim = cheapest();
    if (victim == 0) return false;
    drop(victim);
  }
  const SlotId slot = take_slot();
  snapshots_.emplace(serial, Snapshot{slot, position, SnapshotKind::landmark, 0, clock_});
  if (!fill(slot)) drop(serial);
  return has_snapshot(serial);
}

void StateManager::forget(uint64_t serial) {
  if (has_snapshot(serial)) drop(serial);
}

SequenceState StateManager::resume(std::span<const uint64_t> reused, int64_t known, int64_t length) {
  ++running_;
  ++clock_;
  SequenceState sequence;
  for (const uint64_t serial : reused) {
    const auto found = snapshots_.find(serial);
    if (found == snapshots_.end()) continue;
    Snapshot& snapshot = found->second;
    snapshot.parent = latest(sequence);
    snapshot.used = clock_;
    if (snapshot.kind == SnapshotKind::landmark) snapshot.kind = SnapshotKind::passed;
    sequence.chain.push_back(serial);
  }
  if (!reused.empty()) {
    Snapshot& start = snapshots_.at(reused.back());
    start.kind = std::max(start.kind, SnapshotKind::landmark);
    if (start.kind != SnapshotKind::fork) pass_over_branches(reused.back());
    sequence.current = start.slot;
    sequence.position = start.position;
    ++ref_counts_[start.slot];
  }

  const auto mark = [&](int64_t position, SnapshotKind kind) {
    sequence.landmarks[std::max<int64_t>(position, 0) / reuse_tokens_ * reuse_tokens_] = kind;
  };
  mark(length, SnapshotKind::landmark);
  mark(length - kGenerationPromptTokens, SnapshotKind::landmark);
  if (length - sequence.position > kNearTokens) mark(length - kQuestionTokens, SnapshotKind::landmark);
  mark(known, SnapshotKind::fork);
  return sequence;
}

// A conversation that goes on from a snapshot leaves what followed it before, such as dropped reasoning.
void StateManager::pass_over_branches(uint64_t serial) {
  for (auto& [other, snapshot] : snapshots_) {
    uint64_t ancestor = snapshot.parent;
    while (ancestor != 0 && ancestor != serial) ancestor = snapshots_.at(ancestor).parent;
    if (ancestor == serial && snapshot.kind == SnapshotKind::landmark) snapshot.kind = SnapshotKind::passed;
  }
}

SnapshotKind StateManager::kind_at(const SequenceState& sequence, int64_t position) const {
  const auto found = sequence.landmarks.find(position);
  if (found != sequence.landmarks.end()) return found->second;
  return position % kSnapshotInterval == 0 ? SnapshotKind::interval : SnapshotKind::progress;
}

// Returns the landmarks and the intervals within (begin, end], in order.
std::vector<int64_t> StateManager::wanted(const SequenceState& sequence, int64_t begin, int64_t end) const {
  std::vector<int64_t> positions;
  for (int64_t position = round_up(begin + 1, reuse_tokens_); position <= end; position += reuse_tokens_) {
    if (kind_at(sequence, position) != SnapshotKind::progress) positions.push_back(position);
  }
  return positions;
}

int64_t StateManager::reach(const SequenceState& sequence, int64_t begin, int64_t goal) const {
  if (!options_.snapshots_are_stored) return goal;
  const std::vector<int64_t> positions = wanted(sequence, begin, goal);
  const int64_t spare = std::max<int64_t>(options_.max_slots - 2 * running_, 1);
  return std::ssize(positions) > spare ? positions[spare - 1] : goal;
}

StateTable StateManager::plan(std::span<const Span> spans) {
  StateTable table;
  if (empty()) return table;
  for (const auto& [sequence, begin, certain, end] : spans) {
    sequence->next = take_owed_slot();
    table.moves.push_back({sequence->current, static_cast<int32_t>(begin - sequence->position),
                           sequence->next, static_cast<int32_t>(end - certain)});
  }
  for (const auto& [sequence, begin, certain, end] : spans) {
    const int64_t first_token = std::ssize(table.snapshots);
    table.snapshots.resize(first_token + end - begin, -1);
    std::vector<int64_t> positions = wanted(*sequence, begin, end);
    const int64_t last = end / reuse_tokens_ * reuse_tokens_;
    if (last > (positions.empty() ? begin : positions.back())) positions.push_back(last);
    for (const int64_t position : positions) {
      if (options_.max_snapshots == 0 || !make_room(*sequence, position)) continue;
      table.snapshots[first_token + position - 1 - begin] = sequence->pending[position] = take_slot();
      ++pending_;
    }
  }
  return table;
}

void StateManager::advance(SequenceState& sequence, int64_t certain) {
  if (empty()) return;
  unref(std::exchange(sequence.current, std::exchange(sequence.next, -1)));
  sequence.position = certain;
}

bool StateManager::reach_unit_end(SequenceState& sequence, uint64_t serial, int64_t position) {
  const auto written = sequence.pending.extract(position);
  if (!written) return false;
  --pending_;
  const uint64_t before = latest(sequence);
  if (before != 0 && snapshots_.at(before).kind == SnapshotKind::progress) drop(before);

  const SnapshotKind kind = kind_at(sequence, position);
  const auto [entry, is_new] =
      snapshots_.try_emplace(serial, Snapshot{written.mapped(), position, kind, latest(sequence)});
  if (!is_new) unref(written.mapped());
  entry->second.kind = std::max(entry->second.kind, kind);
  entry->second.used = clock_;
  std::erase_if(sequence.chain, [&](uint64_t earlier) { return !has_snapshot(earlier); });
  sequence.chain.push_back(serial);
  return kind != SnapshotKind::progress;
}

void StateManager::end_step(SequenceState& sequence) {
  unref(std::exchange(sequence.next, -1));
  pending_ -= std::ssize(sequence.pending);
  for (const auto& [position, slot] : std::exchange(sequence.pending, {})) unref(slot);
}

// The next turn of a conversation, or the same request after preemption, starts where this one stopped.
uint64_t StateManager::release(SequenceState& sequence) {
  end_step(sequence);
  unref(std::exchange(sequence.current, -1));
  --running_;
  const uint64_t serial = latest(sequence);
  if (serial == 0) return 0;
  Snapshot& last = snapshots_.at(serial);
  last.used = clock_;
  const SnapshotKind kind = std::exchange(last.kind, std::max(last.kind, SnapshotKind::landmark));
  return kind == SnapshotKind::progress ? serial : 0;
}

uint64_t StateManager::latest(const SequenceState& sequence) const {
  const auto found = std::find_if(sequence.chain.rbegin(), sequence.chain.rend(),
                                  [&](uint64_t serial) { return has_snapshot(serial); });
  return found != sequence.chain.rend() ? *found : 0;
}

// It is the tokens that a snapshot is expected to save. As its neighbours go, it saves more, so those that
// stay are spread evenly. Landmarks lie close together, so each counts as if it stood alone in its interval.
double StateManager::worth(const Snapshot& snapshot) const {
  int64_t saved = snapshot.position - (snapshot.parent != 0 ? position_of(snapshot.parent) : 0);
  if (snapshot.kind >= SnapshotKind::landmark) saved += std::min(snapshot.position, kSnapshotInterval);
  return kChances[static_cast<size_t>(snapshot.kind)] * static_cast<double>(saved) /
         (kPatience + static_cast<double>(clock_ - snapshot.used));
}

// Returns the serial of the least valuable snapshot that no sequence is reading, or 0 if there is none.
uint64_t StateManager::cheapest() const {
  uint64_t found = 0;
  double min_worth = 0;
  for (const auto& [serial, snapshot] : snapshots_) {
    if (ref_counts_[snapshot.slot] > 1 || (found != 0 && worth(snapshot) >= min_worth)) continue;
    found = serial;
    min_worth = worth(snapshot);
  }
  return found;
}

// Whether there is a slot for one more snapshot beside the others.
bool StateManager::has_spare_slot() const {
  if (std::ssize(snapshots_) + pending_ >= options_.max_snapshots) return false;
  return !free_.empty() || slots() < options_.reserved_slots ||
         (slots() < options_.max_slots && may_borrow_());
}

// Returns whether a sequence's snapshot at `position` can have a slot, and drops another for it if need be.
bool StateManager::make_room(const SequenceState& sequence, int64_t position) {
  if (has_spare_slot()) return true;
  const uint64_t before = latest(sequence);
  const bool replaces = before != 0 && snapshots_.at(before).kind == SnapshotKind::progress;
  const uint64_t victim = replaces ? before : cheapest();
  if (victim == 0) return false;

  const SnapshotKind kind = kind_at(sequence, position);
  bool pays = replaces || (options_.snapshots_are_stored && kind != SnapshotKind::progress);
  if (kind >= SnapshotKind::landmark) {
    pays |= victim != before || position - position_of(before) > kNearTokens;
  } else {
    pays |= worth({0, position, kind, before, clock_}) > worth(snapshots_.at(victim));
  }
  if (pays) drop(victim);
  return pays;
}

SlotId StateManager::take_slot() {
  SlotId slot = 0;
  if (!free_.empty()) {
    slot = free_.back();
    free_.pop_back();
  } else if (!given_up_.empty()) {
    slot = given_up_.extract(given_up_.begin()).value();
    discarded_.erase(slot);
  } else {
    FARSPAN_INVARIANT(slots() < options_.max_slots);
    slot = static_cast<SlotId>(ref_counts_.size());
    ref_counts_.push_back(0);
  }
  ref_counts_[slot] = 1;
  return slot;
}

SlotId StateManager::take_owed_slot() {
  const bool may_grow = slots() < std::max(2 * running_, options_.reserved_slots) ||
                        (slots() < options_.max_slots && may_borrow_());
  if (free_.empty() && !may_grow) drop(cheapest());
  return take_slot();
}

void StateManager::shrink() {
  if (free_.empty()) drop(cheapest());
  given_up_.insert(free_.back());
  discarded_.insert(free_.back());
  free_.pop_back();
}

std::vector<SlotId> StateManager::take_discarded() {
  const std::set<SlotId> slots = std::exchange(discarded_, {});
  return {slots.begin(), slots.end()};
}

void StateManager::unref(SlotId slot) {
  if (slot >= 0 && --ref_counts_[slot] == 0) free_.push_back(slot);
}

void StateManager::drop(uint64_t serial) {
  const Snapshot dropped = snapshots_.at(serial);
  snapshots_.erase(serial);
  for (auto& [other, snapshot] : snapshots_) {
    if (snapshot.parent == serial) snapshot.parent = dropped.parent;
  }
  unref(dropped.slot);
}

}  // namespace farspan
