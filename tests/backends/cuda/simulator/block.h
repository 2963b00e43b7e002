#pragma once

// The threads of one simulated block, and how they meet.

#include <random>
#include <span>
#include <string>
#include <vector>

#include "backends/cuda/device/device.h"
#include "backends/cuda/simulator/fiber.h"
#include "backends/cuda/simulator/hopper.h"
#include "backends/cuda/simulator/shared_memory.h"

namespace farspan::cuda::simulator {

// The source of all that `seed` decides.
std::minstd_rand& order();

// Returns start + a [16] b [16], as a tensor core might round it.
float dot(const float* a, const float* b, float start);

struct Thread {
  int index = 0;
  Fiber* fiber = nullptr;
  bool ended = false;
  bool has_waited = false;         // for earlier kernels
  const char* waits_in = nullptr;  // a primitive's name
  Site site;
  void* operands = nullptr;  // of that primitive
  std::vector<Copy> copies;  // in flight, oldest first
  int open_group = 0;

  Party party() const { return {static_cast<int16_t>(index / kLanes), static_cast<int16_t>(index % kLanes)}; }
};

class Block {
 public:
  Block(Grid index, int threads, int shared_bytes);
  // Throws a Fault.
  void run(void (*body)(const void*), const void* kernel);

  // The rest is for the thread that is running.
  static Block& current();
  Grid index() const { return index_; }
  Thread& thread() { return *running_; }
  SharedMemory& shared() { return shared_; }
  HopperState& hopper() { return hopper_; }

  // Waits for the warp's other lanes. The last to come gets all of them, and does the work on their operands
  // before any goes on; the others get none.
  std::span<Thread> meet_warp(const char* primitive, Site site, void* operands);
  void meet_block(Site site);
  // The thread goes on once it has been woken, which may also come first.
  void sleep(const char* primitive, Site site);
  void wake(Thread& thread) { ready_[thread.index / kLanes].push_back(&thread); }
  // Fails if SharedMemory found something wrong.
  void check(const char* wrong, const char* access, int offset, Site site);
  // The thread is not unwound, so nothing but `what` may own memory on its stack.
  [[noreturn]] void fail(Site site, std::string&& what);

 private:
  static void start_thread();
  bool meet(std::span<Thread> group, int& arrived, const char* primitive, Site site);
  // Makes a ready thread the running one. Returns its fiber, or null if none is ready.
  Fiber* pick();
  std::string who_waits() const;

  Grid index_;
  SharedMemory shared_;
  HopperState hopper_;
  std::vector<Thread> threads_;
  std::vector<std::vector<Thread*>> ready_;  // by warp
  std::vector<int> arrived_in_warp_;
  int arrived_in_block_ = 0;
  size_t warp_ = 0;
  Thread* running_ = nullptr;
  void (*body_)(const void*) = nullptr;
  const void* kernel_ = nullptr;
  std::string fault_;
};

}  // namespace farspan::cuda::simulator
