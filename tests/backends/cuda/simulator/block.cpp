#include "backends/cuda/simulator/block.h"

#include <algorithm>
#include <deque>
#include <numeric>
#include <random>
#include <utility>

#include "backends/cuda/simulator.h"
#include "backends/cuda/simulator/enqueue.h"
#include "core/error.h"

namespace farspan::cuda {
namespace simulator {
namespace {

Block* running_block = nullptr;
std::minstd_rand draw;

// Each switch of lanes draws, and a division would be much of its time. A draw has 31 bits.
size_t draw_below(size_t count) { return draw() * count >> 31; }

bool same_place(const Thread& a, const Thread& b) {
  return a.site.line == b.site.line &&
         (a.site.file == b.site.file || !std::strcmp(a.site.file, b.site.file)) &&
         (a.waits_in == b.waits_in || !std::strcmp(a.waits_in, b.waits_in));
}

std::string state_of(const Thread& thread) {
  if (thread.ended) return "has ended";
  return text("waits in {} at {}:{}", thread.waits_in, thread.site.file, thread.site.line);
}

}  // namespace

std::minstd_rand& order() { return draw; }

void seed(uint32_t value) { draw.seed(value); }

Counts& counts() {
  static Counts all;
  return all;
}

Block::Block(Grid index, int threads, int shared_bytes)
    : index_(index),
      shared_(shared_bytes, threads / kLanes),
      threads_(threads),
      ready_(threads / kLanes),
      arrived_in_warp_(threads / kLanes) {
  static auto& fibers = *new std::deque<Fiber>;  // the destructor of a static object may still run kernels
  while (std::ssize(fibers) < threads) fibers.emplace_back();
  for (std::vector<Thread*>& lanes : ready_) lanes.reserve(kLanes);
  for (int i = 0; i < threads; ++i) {
    threads_[i].index = i;
    threads_[i].fiber = &fibers[i];
    fibers[i].reset(&start_thread);
    ready_[i / kLanes].push_back(&threads_[i]);
  }
}

Block& Block::current() { return *running_block; }

void Block::start_thread() {
  Block& block = current();
  block.body_(block.kernel_);
  if (!block.thread().copies.empty())
    block.fail(block.thread().site, "ended with a copy that was not waited for");
  if (!block.thread().has_waited)
    block.fail(block.thread().site, "ended without waiting for earlier kernels");
  Thread& self = block.thread();
  self.ended = true;
  self.fiber->leave_for(block.pick());
}

// A warp runs for a long while, so that warps drift as far apart as the barriers let them.
Fiber* Block::pick() {
  if (ready_[warp_].empty() || draw_below(1024) == 0) warp_ = draw_below(ready_.size());
  for (size_t tried = 0; ready_[warp_].empty(); warp_ = (warp_ + 1) % ready_.size()) {
    if (++tried == ready_.size()) return nullptr;
  }
  std::vector<Thread*>& lanes = ready_[warp_];
  running_ = std::exchange(lanes[draw_below(lanes.size())], lanes.back());
  lanes.pop_back();
  return running_->fiber;
}

void Block::run(void (*body)(const void*), const void* kernel) {
  body_ = body;
  kernel_ = kernel;
  running_block = this;
  warp_ = draw_below(ready_.size());
  pick()->resume();  // The threads hand over to each other, until none is ready or one fails.
  running_block = nullptr;
  if (fault_.empty() && !std::ranges::all_of(threads_, &Thread::ended)) fault_ = "deadlock:" + who_waits();
  if (fault_.empty() && hopper_.unfinished()) fault_ = hopper_.unfinished();
  if (!fault_.empty()) throw Fault(text("block ({}, {}, {}): {}", index_.x, index_.y, index_.z, fault_));
}

std::string Block::who_waits() const {
  std::string all;
  std::string last;
  for (const Thread& thread : threads_) {
    const std::string state = state_of(thread);
    if (state != std::exchange(last, state))
      all += text("\n  from thread {} on, each {}", thread.index, state);
  }
  return all;
}

bool Block::meet(std::span<Thread> group, int& arrived, const char* primitive, Site site) {
  Thread& self = thread();
  self.waits_in = primitive;
  self.site = site;
  if (++arrived < std::ssize(group)) {
    self.fiber->yield_to(pick());
    return false;
  }
  arrived = 0;
  for (Thread& other : group) {
    if (!same_place(self, other)) {
      std::string what = text("divergent {}: thread {} {}", primitive, other.index, state_of(other));
      fail(site, std::move(what));
    }
    if (&other != &self) wake(other);
  }
  return true;
}

std::span<Thread> Block::meet_warp(const char* primitive, Site site, void* operands) {
  const int warp = thread().index / kLanes;
  const std::span lanes = std::span(threads_).subspan(warp * kLanes, kLanes);
  thread().operands = operands;
  return meet(lanes, arrived_in_warp_[warp], primitive, site) ? lanes : std::span<Thread>();
}

void Block::meet_block(Site site) {
  if (meet(threads_, arrived_in_block_, "sync_block", site)) shared_.block_met();
}

void Block::sleep(const char* primitive, Site site) {
  Thread& self = thread();
  self.waits_in = primitive;
  self.site = site;
  self.fiber->yield_to(pick());
}

void Block::check(const char* wrong, const char* access, int offset, Site site) {
  if (wrong) fail(site, text("the {} at shared offset {} {}", access, offset, wrong));
}

void Block::fail(Site site, std::string&& what) {
  fault_ = text("thread {} at {}:{}: {}", thread().index, site.file, site.line, what);
  std::string().swap(what);
  thread().fiber->leave_for(nullptr);
}

}  // namespace simulator

void simulate(Grid grid, int threads, int shared_bytes, void (*run)(const void*), const void* kernel,
              const void* unpadded, int kernel_bytes, Stream stream) {
  if (std::min({grid.x, grid.y, grid.z}) < 1 || std::max(grid.y, grid.z) > 65535 || threads < 1 ||
      threads > 1024 || threads % kLanes != 0 ||
      shared_bytes > (has_hopper() ? kMaxHopperSharedBytes : kMaxSharedBytes)) {
    throw simulator::Fault(
        text("cannot launch ({}, {}, {}) blocks of {} threads with {} bytes of shared memory", grid.x, grid.y,
             grid.z, threads, shared_bytes));
  }
  std::vector<const void*> arguments((kernel_bytes + sizeof(void*) - 1) / sizeof(void*));
  std::vector<const void*> words(arguments.size());
  std::memcpy(arguments.data(), kernel, kernel_bytes);
  std::memcpy(words.data(), unpadded, kernel_bytes);
  simulator::enqueue_kernel(stream, words, [=] {
    std::vector<int> blocks(int64_t{grid.x} * grid.y * grid.z);
    std::iota(blocks.begin(), blocks.end(), 0);
    std::ranges::shuffle(blocks, simulator::order());
    for (const int block : blocks) {
      const Grid index{block % grid.x, block / grid.x % grid.y, block / grid.x / grid.y};
      simulator::Block(index, threads, shared_bytes).run(run, arguments.data());
    }
  });
}

}  // namespace farspan::cuda
