#include "backends/cuda/runtime/runtime.h"

#include <gtest/gtest.h>

#include <set>
#include <thread>
#include <vector>

#include "backends/cuda/simulator.h"
#include "platform/memory.h"
#include "support/refuses.h"

namespace farspan::cuda {
namespace {

using runtime::Memory;
using simulator::counts;
using simulator::Fault;

// Appends a digit to a decimal number, which thus tells what ran in which order.
struct Append {
  static constexpr int kThreads = 32;
  static constexpr int kSharedBytes = 0;
  int8_t digit;  // with padding after it
  int64_t* number;

  void run() const {
    if (digit < 0) shuffle(0, digit);
    if (thread_index() == 0) *number = *number * 10 + digit;
  }
};

class SimulatedMemory final : public Allocator {
 public:
  explicit SimulatedMemory(Memory kind) : kind_(kind) {}
  std::byte* allocate(int64_t bytes) override { return runtime::allocate(kind_, bytes); }
  void release(std::byte* data) noexcept override { runtime::release(kind_, data); }

 private:
  Memory kind_;
};

class SimulatedRuntime : public testing::Test {
 protected:
  SimulatedRuntime() { *number = 0; }
  void append(int8_t digit, const runtime::OwnStream& stream) {
    launch(Append{digit, number}, {}, stream.get());
  }

  SimulatedMemory device{Memory::device};
  SimulatedMemory pinned{Memory::pinned};
  Arena on_device{&device};
  Arena on_host{&pinned};
  int64_t* number = on_host.array<int64_t>(1);
  runtime::OwnStream a = runtime::make_stream();
  runtime::OwnStream b = runtime::make_stream();
  runtime::OwnEvent event = runtime::make_event();
};

TEST_F(SimulatedRuntime, RunsOnlyWhatTheHostWaitsFor) {
  append(1, a);
  runtime::record(event.get(), a.get());
  append(2, a);
  append(3, b);
  EXPECT_EQ(*number, 0);
  runtime::wait(event.get());
  EXPECT_EQ(*number, 1);
  runtime::wait(a.get());
  EXPECT_EQ(*number, 12);
  b.reset();
  pinned.release(pinned.allocate(1));
  EXPECT_EQ(*number, 123);
}

TEST_F(SimulatedRuntime, TakesEveryOrderThatEventsAllowAndNoOther) {
  const auto order = [&](uint32_t seed) {
    simulator::seed(seed);
    *number = 0;
    append(1, a);
    append(2, a);
    runtime::record(event.get(), a.get());
    append(3, b);
    append(4, b);
    runtime::make_wait(b.get(), event.get());
    append(5, b);
    runtime::wait(b.get());
    return *number;
  };
  std::set<int64_t> orders;
  for (uint32_t seed = 1; seed < 500; ++seed) orders.insert(order(seed));
  EXPECT_EQ(orders, (std::set<int64_t>{12345, 13245, 13425, 31245, 31425, 34125}));
  for (uint32_t seed = 1; seed < 10; ++seed) EXPECT_EQ(order(seed), order(seed));
}

TEST_F(SimulatedRuntime, AStreamWaitsForTheRecordThatAnEventHadThen) {
  runtime::make_wait(b.get(), event.get());
  append(1, a);
  runtime::record(event.get(), a.get());
  runtime::make_wait(b.get(), event.get());
  append(2, a);
  runtime::record(event.get(), a.get());
  runtime::wait(b.get());
  EXPECT_EQ(*number, 1);
}

TEST_F(SimulatedRuntime, TheNullStreamRunsAtOnceAfterWhatItWaitsFor) {
  append(1, a);
  append(2, nullptr);
  EXPECT_EQ(*number, 2);
  runtime::record(event.get(), a.get());
  runtime::make_wait(nullptr, event.get());
  append(3, nullptr);
  EXPECT_EQ(*number, 213);
}

TEST_F(SimulatedRuntime, ACopyReadsItsSourceWhenItRuns) {
  const simulator::Counts before = counts();
  int64_t* middle = on_device.array<int64_t>(2);
  int64_t* out = on_host.array<int64_t>(2);
  runtime::zero(middle, 16, a.get());
  runtime::copy(middle, number, 8, a.get());
  runtime::copy(out, middle, 16, a.get());
  *number = 7;
  runtime::wait(a.get());
  EXPECT_EQ(out[0], 7);
  EXPECT_EQ(out[1], 0);
  EXPECT_EQ(counts().bytes_to_gpu, before.bytes_to_gpu + 8);
  EXPECT_EQ(counts().bytes_to_host, before.bytes_to_host + 16);
}

TEST_F(SimulatedRuntime, MemoryStartsAsNanAndRunsOut) {
  const simulator::MemoryLimit limit(Memory::device, 100 << 20);
  const Reservation large(99 << 20, &device);
  runtime::copy(number, large.data() + large.size() - 8, 8, nullptr);
  EXPECT_EQ(*number, -1);
  EXPECT_EQ(runtime::properties().free_bytes, 1 << 20);
  EXPECT_EQ(device.allocate((1 << 20) + 1), nullptr);
  EXPECT_NE(Reservation(1 << 20, &device).data(), nullptr);
  EXPECT_EQ(runtime::properties().free_bytes, 1 << 20);
}

TEST_F(SimulatedRuntime, TheHostCannotReadTheGpusMemory) {
  volatile int64_t* hidden = on_device.array<int64_t>(1);
  EXPECT_DEATH(*number = *hidden, "");
  runtime::zero(const_cast<int64_t*>(hidden), 8, nullptr);
  EXPECT_DEATH(*number = *hidden, "");
}

TEST_F(SimulatedRuntime, QueuedWorkMayUseWhatAnArenaHasGivenBack) {
  {
    const Arena::Scope scope(on_device);
    int64_t* scratch = on_device.array<int64_t>(1);
    runtime::zero(scratch, 8, a.get());
    launch(Append{4, scratch}, {}, a.get());
    runtime::copy(number, scratch, 8, a.get());
  }
  runtime::wait(a.get());
  EXPECT_EQ(*number, 4);
}

TEST_F(SimulatedRuntime, RefusesMemoryThatAGpuCannotReach) {
  std::vector<int64_t> heap(1);
  int64_t stack = 0;
  for (int64_t* unpinned : {heap.data(), &stack}) {
    EXPECT_TRUE(refuses<Fault>([&] { launch(Append{1, unpinned}, {}, a.get()); }, {"word 1", "unpinned"}));
    EXPECT_TRUE(refuses<Fault>([&] { runtime::zero(unpinned, 8, a.get()); }, {"unpinned"}));
  }
  const Reservation small(100, &device);
  EXPECT_TRUE(refuses<Fault>([&] { runtime::copy(number, small.data() + 96, 8, a.get()); }, {"leaves"}));
  EXPECT_TRUE(
      refuses<Fault>([&] { runtime::copy(small.data(), small.data() + 4, 8, a.get()); }, {"overlaps"}));
}

TEST_F(SimulatedRuntime, PaddingIsNoPointer) {
  Append kernel{};
  const auto stale = reinterpret_cast<uintptr_t>(&kernel);
  std::memcpy(&kernel, &stale, sizeof(stale));
  kernel.digit = 1;
  kernel.number = number;
  EXPECT_NO_THROW(launch(kernel, {}, a.get()));
}

TEST_F(SimulatedRuntime, AKernelsFaultComesWithTheWait) {
  append(-1, a);
  append(2, a);
  EXPECT_TRUE(refuses<Fault>([&] { runtime::wait(a.get()); }, {"there is no lane -1"}));
  append(3, a);
  runtime::wait(a.get());
  EXPECT_EQ(*number, 3);
}

TEST_F(SimulatedRuntime, AGraphRunsOnlyWhenReplayed) {
  const simulator::Counts before = counts();
  runtime::OwnGraph graph = runtime::capture(a.get(), [&] {
    append(1, a);
    append(2, a);
  });
  runtime::wait(a.get());
  EXPECT_EQ(*number, 0);
  runtime::replay(graph.get(), a.get());
  runtime::replay(graph.get(), a.get());
  graph.reset();
  EXPECT_EQ(*number, 0);
  runtime::wait(a.get());
  EXPECT_EQ(*number, 1212);
  EXPECT_EQ(counts().captures, before.captures + 1);
  EXPECT_EQ(counts().replays, before.replays + 2);
  EXPECT_EQ(counts().launches, before.launches);
}

TEST_F(SimulatedRuntime, ACaptureForbidsWhatAGraphCannotHold) {
  std::byte* spare = device.allocate(8);
  int64_t unpinned = 0;
  const std::vector<std::function<void()>> bodies{[&] { runtime::wait(a.get()); },
                                                  [&] { runtime::wait(event.get()); },
                                                  [&] { device.allocate(8); },
                                                  [&] { device.release(spare); },
                                                  [&] { runtime::record(event.get(), a.get()); },
                                                  [&] { runtime::make_wait(a.get(), event.get()); },
                                                  [&] { runtime::copy(number, &unpinned, 8, a.get()); }};
  for (const std::function<void()>& body : bodies)
    EXPECT_TRUE(refuses<Fault>([&] { runtime::capture(a.get(), body); }, {"during a capture"}));
  append(1, a);
  runtime::wait(a.get());
  EXPECT_EQ(*number, 1);
}

TEST_F(SimulatedRuntime, OtherThreadsAreFreeDuringACapture) {
  runtime::capture(a.get(), [&] {
    std::thread([&] {
      append(1, b);
      device.release(device.allocate(8));
    }).join();
  });
  EXPECT_EQ(*number, 1);
}

TEST_F(SimulatedRuntime, AGraphMustNotOutliveItsMemory) {
  std::byte* data = device.allocate(8);
  const runtime::OwnGraph graph = runtime::capture(a.get(), [&] { runtime::zero(data, 8, a.get()); });
  device.release(data);
  EXPECT_TRUE(refuses<Fault>([&] { runtime::replay(graph.get(), a.get()); }, {"released"}));
}

TEST_F(SimulatedRuntime, AStreamBelongsToOneGpu) {
  EXPECT_EQ(runtime::select(1), runtime::kNoGpu);
  const runtime::OwnStream other = runtime::make_stream();
  EXPECT_TRUE(refuses<Fault>([&] { runtime::record(event.get(), other.get()); }, {"stream of GPU 1"}));
  std::thread([&] { EXPECT_TRUE(refuses<Fault>([&] { append(1, other); }, {"stream of GPU 1"})); }).join();
  EXPECT_EQ(runtime::select(runtime::kNoGpu), 1);
}

}  // namespace
}  // namespace farspan::cuda
