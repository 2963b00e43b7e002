#include "backends/cuda/simulator/shared_memory.h"

namespace farspan::cuda::simulator {
namespace {

constexpr const char* kRacesWithWrite = "races with another thread's write: a barrier is missing";
constexpr const char* kRacesWithRead = "races with another thread's read: a barrier is missing";
constexpr const char* kRacesWithIncrement = "races with another thread's increment: a barrier is missing";

}  // namespace

SharedMemory::SharedMemory(int bytes, int warps)
    : words_(bytes / 4, 0xFFFFFFFF), histories_(bytes / 4), warp_met_(warps) {}

const char* SharedMemory::check_place(int offset, int bytes) const {
  if (offset < 0 || offset / 4 + bytes / 4 > std::ssize(words_)) return "is out of bounds";
  if (offset % bytes != 0) return "is misaligned";
  for (int word = offset / 4; word < (offset + bytes) / 4; ++word) {
    if (histories_[word].in_flight) return "meets a copy that was not waited for";
  }
  return nullptr;
}

bool SharedMemory::precedes(const Access& access, Party party) const {
  if (access.time < block_met_) return true;
  if (access.party.warp != party.warp) return false;
  return access.time < warp_met_[party.warp] ||
         (access.party.lane == party.lane && party.lane != Party::kSeveral);
}

void SharedMemory::join(Access& access, Party party) const {
  if (!precedes(access, party)) {
    party.lane = Party::kSeveral;
    if (access.party.warp != party.warp) party.warp = Party::kSeveral;
  }
  access = {party, now_};
}

const char* SharedMemory::read(Party party, int offset, int bytes, void* out) {
  if (const char* wrong = check_place(offset, bytes)) return wrong;
  for (int word = offset / 4; word < (offset + bytes) / 4; ++word) {
    History& history = histories_[word];
    if (!precedes(history.write, party)) return kRacesWithWrite;
    if (!precedes(history.increment, party)) return kRacesWithIncrement;
    join(history.read, party);
  }
  std::memcpy(out, &words_[offset / 4], bytes);
  return nullptr;
}

const char* SharedMemory::increment(Party party, int offset) {
  if (const char* wrong = check_place(offset, 4)) return wrong;
  History& history = histories_[offset / 4];
  if (!precedes(history.write, party)) return kRacesWithWrite;
  if (!precedes(history.read, party)) return kRacesWithRead;
  join(history.increment, party);
  ++words_[offset / 4];
  return nullptr;
}

const char* SharedMemory::start_copy(Party party, int offset, int bytes) {
  if (const char* wrong = check_place(offset, bytes)) return wrong;
  for (int word = offset / 4; word < (offset + bytes) / 4; ++word) {
    History& history = histories_[word];
    if (!precedes(history.write, party)) return kRacesWithWrite;
    if (!precedes(history.read, party)) return kRacesWithRead;
    if (!precedes(history.increment, party)) return kRacesWithIncrement;
    history.in_flight = true;
  }
  return nullptr;
}

void SharedMemory::land_copy(Party party, int offset, int bytes, const void* from) {
  for (int word = offset / 4; word < (offset + bytes) / 4; ++word) {
    histories_[word].write = {party, now_};
    histories_[word].in_flight = false;
  }
  std::memcpy(&words_[offset / 4], from, bytes);
}

const char* SharedMemory::write(Party party, int offset, int bytes, const void* from) {
  const char* wrong = start_copy(party, offset, bytes);
  if (!wrong) land_copy(party, offset, bytes, from);
  return wrong;
}

}  // namespace farspan::cuda::simulator
