#include "cuda/shared_memory.h"

namespace farspan::cuda::simulator {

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

const char* SharedMemory::read(Party party, int offset, int bytes, void* out) {
  if (const char* wrong = check_place(offset, bytes)) return wrong;
  for (int word = offset / 4; word < (offset + bytes) / 4; ++word) {
    History& history = histories_[word];
    if (!precedes(history.write, party)) return "races with another thread's write: a barrier is missing";
    Party readers = party;
    if (!precedes(history.read, party)) {
      readers.lane = Party::kSeveral;
      if (history.read.party.warp != party.warp) readers.warp = Party::kSeveral;
    }
    history.read = {readers, now_};
  }
  std::memcpy(out, &words_[offset / 4], bytes);
  return nullptr;
}

const char* SharedMemory::start_copy(Party party, int offset, int bytes) {
  if (const char* wrong = check_place(offset, bytes)) return wrong;
  for (int word = offset / 4; word < (offset + bytes) / 4; ++word) {
    History& history = histories_[word];
    if (!precedes(history.write, party)) return "races with another thread's write: a barrier is missing";
    if (!precedes(history.read, party)) return "races with another thread's read: a barrier is missing";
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
