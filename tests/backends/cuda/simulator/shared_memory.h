#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backends/cuda/device/device.h"

namespace farspan::cuda::simulator {

// One thread, or all of a warp's. Past the block's warps, a lane stands for the copies of one mbarrier.
struct Party {
  static constexpr int16_t kSeveral = -1;
  int16_t warp = 0;
  int16_t lane = 0;

  uint32_t lanes() const { return lane == kSeveral ? ~0U : 1U << lane; }
};

// A vector clock: for each thread, the time before which its accesses are known to be done.
using Clock = std::vector<int32_t>;

// The shared memory of a block. It starts as NaN in every float format. Each word remembers who touched it
// and when, so a race is found whether or not this order of execution would have shown it.
class SharedMemory {
 public:
  static constexpr int kMaxBarriers = 2 * kLanes;

  SharedMemory(int bytes, int warps);

  // Each returns what is wrong with the access, or null. `bytes` is 4, 8 or 16.
  [[nodiscard]] const char* read(Party party, int offset, int bytes, void* out);
  [[nodiscard]] const char* write(Party party, int offset, int bytes, const void* from);
  [[nodiscard]] const char* add(Party party, int offset, uint32_t addend, uint32_t& before);
  // No one may touch these bytes until they have landed.
  [[nodiscard]] const char* start_copy(Party party, int offset, int bytes);
  void land_copy(Party party, int offset, int bytes, const void* from);
  // A wgmma's read of 16 bytes, whose writers must have published them.
  [[nodiscard]] const char* read_operand(int warp, int offset, void* out);
  void publish(Party party);

  void block_met() { block_met_ = ++now_; }
  void warp_met(int warp);
  // Whoever acquires the clock comes after all that the party did before it released it.
  void release(Party party, Clock& clock);
  void acquire(Party party, const Clock& clock);
  // Returns the party for the copies that land now on that mbarrier.
  Party copier(int barrier);

 private:
  struct Access {
    int32_t warp;
    uint32_t lanes;
    int32_t time;
    bool operator==(const Access&) const = default;
  };
  struct History {
    Access write{0, 0, -1};
    uint32_t readers = 0;  // warps, since that write. Each has its entry in `touches_`
    uint32_t incrementers = 0;
    bool in_flight = false;
  };

  static int thread_of(Party party) { return party.warp * kLanes + party.lane; }
  const char* check_place(int offset, int bytes) const;
  int32_t time_of(Party party) const;
  int32_t advance(Party party);
  bool precedes(const Access& access, Party party);
  bool is_known(const Access& access, Party party);
  bool all_precede(uint32_t warps, int word, Party party);
  void join(uint32_t& warps, int word, Party party);
  Access& touch(int warp, int word) { return touches_[warp * words_.size() + word]; }

  int warps_;
  std::span<uint32_t> words_;
  std::span<History> histories_;
  Access* touches_;  // by warp and word: the latest reads or increments
  std::vector<int32_t> warp_met_;
  int32_t block_met_ = 0;
  int32_t now_ = 0;
  // These are by thread. Lanes that do the same have the same time.
  std::vector<int32_t> times_;
  std::vector<int32_t> published_;
  std::vector<Clock> known_;  // empty until something is acquired
  Access last_known_{0, 0, -1};
  Party last_knower_;
};

}  // namespace farspan::cuda::simulator
