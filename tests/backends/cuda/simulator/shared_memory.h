#pragma once

#include <cstdint>
#include <vector>

#include "backends/cuda/device/device.h"

namespace farspan::cuda::simulator {

// One thread, or a set that is known only as lying in one warp, or in the block.
struct Party {
  static constexpr int16_t kSeveral = -1;
  int16_t warp = 0;
  int16_t lane = 0;
};

// The shared memory of a block. It starts as NaN in every float format. Each word remembers who touched it
// since which barrier, so a race is found whether or not this order of execution would have shown it.
class SharedMemory {
 public:
  SharedMemory(int bytes, int warps);

  // Each returns what is wrong with the access, or null. `bytes` is 4, 8 or 16.
  [[nodiscard]] const char* read(Party party, int offset, int bytes, void* out);
  [[nodiscard]] const char* write(Party party, int offset, int bytes, const void* from);
  [[nodiscard]] const char* increment(Party party, int offset);
  // No one may touch these bytes until they have landed.
  [[nodiscard]] const char* start_copy(Party party, int offset, int bytes);
  void land_copy(Party party, int offset, int bytes, const void* from);

  void block_met() { block_met_ = ++now_; }
  void warp_met(int warp) { warp_met_[warp] = ++now_; }

 private:
  struct Access {
    Party party;
    int32_t time = -1;
  };
  struct History {
    Access write;
    Access read;
    Access increment;
    bool in_flight = false;
  };

  const char* check_place(int offset, int bytes) const;
  bool precedes(const Access& access, Party party) const;
  void join(Access& access, Party party) const;

  std::vector<uint32_t> words_;
  std::vector<History> histories_;
  std::vector<int32_t> warp_met_;
  int32_t block_met_ = 0;
  int32_t now_ = 0;
};

}  // namespace farspan::cuda::simulator
