#include "backends/cuda/simulator/shared_memory.h"

#include <algorithm>
#include <bit>
#include <tuple>

namespace farspan::cuda::simulator {
namespace {

constexpr const char* kRacesWithWrite = "races with another thread's write: a barrier is missing";
constexpr const char* kRacesWithRead = "races with another thread's read: a barrier is missing";
constexpr const char* kRacesWithIncrement = "races with another thread's increment: a barrier is missing";

void merge(Clock& into, const Clock& from) {
  if (into.size() < from.size()) into.resize(from.size());
  for (size_t i = 0; i < from.size(); ++i) into[i] = std::max(into[i], from[i]);
}

template <class Test>
bool all_bits(uint32_t bits, Test test) {
  for (; bits != 0; bits &= bits - 1) {
    if (!test(std::countr_zero(bits))) return false;
  }
  return true;
}

}  // namespace

SharedMemory::SharedMemory(int bytes, int warps)
    : warps_(warps),
      warp_met_(warps + kMaxBarriers / kLanes),
      times_(warps * kLanes + kMaxBarriers),
      published_(warps * kLanes) {
  // One block runs at a time, so all use the same memory. No touch is read before it is written.
  static auto& words = *new std::vector<uint32_t>;
  static auto& histories = *new std::vector<History>;
  static auto& touches = *new std::vector<Access>;
  words.assign(bytes / 4, 0xFFFFFFFF);
  histories.assign(bytes / 4, {});
  words_ = words;
  histories_ = histories;
  if (touches.size() < warps * words_.size()) touches.resize(warps * words_.size());
  touches_ = touches.data();
}

const char* SharedMemory::check_place(int offset, int bytes) const {
  if (offset < 0 || offset / 4 + bytes / 4 > std::ssize(words_)) return "is out of bounds";
  if (offset % bytes != 0) return "is misaligned";
  for (int word = offset / 4; word < (offset + bytes) / 4; ++word) {
    if (histories_[word].in_flight) return "meets a copy that was not waited for";
  }
  return nullptr;
}

int32_t SharedMemory::time_of(Party party) const {
  const int32_t met = std::max(block_met_, warp_met_[party.warp]);
  if (party.lane != Party::kSeveral) return std::max(met, times_[thread_of(party)]);
  return known_.empty() ? met : std::max(met, times_[party.warp * kLanes + kLanes - 1]);
}

int32_t SharedMemory::advance(Party party) {
  const int32_t time = times_[thread_of(party)] = time_of(party) + 1;
  now_ = std::max(now_, time);
  return time;
}

bool SharedMemory::precedes(const Access& access, Party party) {
  if (access.time < block_met_) return true;
  if (access.warp == party.warp) {
    if (access.time < warp_met_[party.warp]) return true;
    if (party.lane != Party::kSeveral && access.lanes == party.lanes()) return true;
  }
  return !known_.empty() && is_known(access, party);
}

// Neighbouring words mostly ask the same.
bool SharedMemory::is_known(const Access& access, Party party) {
  if (access == last_known_ && party.warp == last_knower_.warp && party.lane == last_knower_.lane)
    return true;
  const bool known = all_bits(party.lanes(), [&](int own) {
    const Clock& clock = known_[party.warp * kLanes + own];
    return !clock.empty() &&
           all_bits(access.lanes, [&](int lane) { return access.time < clock[access.warp * kLanes + lane]; });
  });
  if (known) std::tie(last_known_, last_knower_) = std::pair(access, party);
  return known;
}

bool SharedMemory::all_precede(uint32_t warps, int word, Party party) {
  return all_bits(warps, [&](int warp) { return precedes(touch(warp, word), party); });
}

void SharedMemory::join(uint32_t& warps, int word, Party party) {
  Access& access = touch(party.warp, word);
  const bool adds =
      (warps >> party.warp & 1) != 0 && access.time >= std::max(block_met_, warp_met_[party.warp]);
  access = {party.warp, party.lanes() | (adds ? access.lanes : 0),
            std::max(time_of(party), adds ? access.time : 0)};
  warps |= 1U << party.warp;
}

const char* SharedMemory::read(Party party, int offset, int bytes, void* out) {
  if (const char* wrong = check_place(offset, bytes)) return wrong;
  for (int word = offset / 4; word < (offset + bytes) / 4; ++word) {
    History& history = histories_[word];
    if (!precedes(history.write, party)) return kRacesWithWrite;
    if (!all_precede(history.incrementers, word, party)) return kRacesWithIncrement;
    history.incrementers &= ~(1U << party.warp);
    join(history.readers, word, party);
  }
  std::memcpy(out, &words_[offset / 4], bytes);
  return nullptr;
}

const char* SharedMemory::read_operand(int warp, int offset, void* out) {
  if (const char* wrong = read({static_cast<int16_t>(warp), Party::kSeveral}, offset, 16, out)) return wrong;
  for (int word = offset / 4; word < offset / 4 + 4; ++word) {
    const Access& write = histories_[word].write;
    const auto published = [&](int lane) { return write.time < published_[write.warp * kLanes + lane]; };
    if (write.warp < warps_ && !all_bits(write.lanes, published)) return "was not published to products";
  }
  return nullptr;
}

void SharedMemory::publish(Party party) { published_[thread_of(party)] = advance(party); }

const char* SharedMemory::add(Party party, int offset, uint32_t addend, uint32_t& before) {
  if (const char* wrong = check_place(offset, 4)) return wrong;
  History& history = histories_[offset / 4];
  if (!precedes(history.write, party)) return kRacesWithWrite;
  if (!all_precede(history.readers, offset / 4, party)) return kRacesWithRead;
  history.readers &= ~(1U << party.warp);
  join(history.incrementers, offset / 4, party);
  before = words_[offset / 4];
  words_[offset / 4] += addend;
  return nullptr;
}

const char* SharedMemory::start_copy(Party party, int offset, int bytes) {
  if (const char* wrong = check_place(offset, bytes)) return wrong;
  for (int word = offset / 4; word < (offset + bytes) / 4; ++word) {
    History& history = histories_[word];
    if (!precedes(history.write, party)) return kRacesWithWrite;
    if (!all_precede(history.readers, word, party)) return kRacesWithRead;
    if (!all_precede(history.incrementers, word, party)) return kRacesWithIncrement;
    history.in_flight = true;
  }
  return nullptr;
}

void SharedMemory::land_copy(Party party, int offset, int bytes, const void* from) {
  std::fill_n(&histories_[offset / 4], bytes / 4, History{{party.warp, party.lanes(), time_of(party)}});
  std::memcpy(&words_[offset / 4], from, bytes);
}

const char* SharedMemory::write(Party party, int offset, int bytes, const void* from) {
  const char* wrong = start_copy(party, offset, bytes);
  if (!wrong) land_copy(party, offset, bytes, from);
  return wrong;
}

void SharedMemory::warp_met(int warp) {
  warp_met_[warp] = ++now_;
  if (known_.empty()) return;
  Clock* lanes = &known_[warp * kLanes];
  for (int lane = 1; lane < kLanes; ++lane) merge(lanes[0], lanes[lane]);
  std::fill_n(lanes + 1, kLanes - 1, lanes[0]);
}

void SharedMemory::release(Party party, Clock& clock) {
  known_.resize(times_.size());
  clock.resize(times_.size());
  merge(clock, known_[thread_of(party)]);
  for (int thread = party.warp * kLanes; thread < (party.warp + 1) * kLanes; ++thread)
    clock[thread] = std::max(clock[thread], warp_met_[party.warp]);
  clock[thread_of(party)] = advance(party);
}

void SharedMemory::acquire(Party party, const Clock& clock) {
  if (!clock.empty()) merge(known_[thread_of(party)], clock);
}

Party SharedMemory::copier(int barrier) {
  const Party party{static_cast<int16_t>(warps_ + barrier / kLanes), static_cast<int16_t>(barrier % kLanes)};
  times_[thread_of(party)] = ++now_;
  return party;
}

}  // namespace farspan::cuda::simulator
