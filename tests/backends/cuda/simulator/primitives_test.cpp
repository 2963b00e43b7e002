#include <gmock/gmock.h>

#include <algorithm>
#include <array>
#include <random>
#include <vector>

#include "backends/cuda/device/device.h"
#include "backends/cuda/simulator.h"

namespace farspan::cuda {
namespace {

using testing::AllOf;
using testing::HasSubstr;

template <class Body>
struct TwoWarps {
  static constexpr int kThreads = 64;
  static constexpr int kSharedBytes = 1024;
  Body body;
  void run() const { body(thread_index()); }
};

// What the simulator finds wrong with body(thread), if anything.
template <class Body>
std::string fault_of(const Body& body, Grid grid = {}) {
  try {
    launch(TwoWarps<Body>{body}, grid, nullptr);
  } catch (const simulator::Fault& fault) {
    return fault.what();
  }
  return "";
}

alignas(16) constexpr std::array<uint32_t, 8> kSource{10, 11, 12, 13, 14, 15, 16, 17};

TEST(Simulator, RunsEachThreadOnceInAnOrderThatTheSeedDecides) {
  const auto order = [](uint32_t seed) {
    simulator::seed(seed);
    std::vector<int> ran;
    const auto note = [&](int thread) {
      const Grid block = block_index();
      ran.push_back(((block.z * 3 + block.y) * 2 + block.x) * 64 + thread);
    };
    EXPECT_EQ(fault_of(note, {2, 3, 2}), "");
    return ran;
  };
  std::vector<int> ran = order(1);
  EXPECT_EQ(order(1), ran);
  EXPECT_NE(order(2), ran);
  std::ranges::sort(ran);
  ASSERT_EQ(ran.size(), 12 * 64);
  for (int i = 0; i < 12 * 64; ++i) ASSERT_EQ(ran[i], i);
}

TEST(Simulator, ShufflesAndVotesWithinAWarp) {
  const auto body = [](int thread) {
    EXPECT_EQ(shuffle(thread, (thread + 5) % 32), thread / 32 * 32 + (thread + 5) % 32);
    EXPECT_EQ(ballot(thread == 3 || thread >= 62), thread < 32 ? 8 : 0xC0000000);
  };
  EXPECT_EQ(fault_of(body), "");
}

TEST(Simulator, IncrementsRaceWithLoadsAndStoresButNotWithEachOther) {
  const auto count = [](bool sync_before, bool sync_after) {
    return fault_of([=](int thread) {
      if (thread == 0) store_shared<1>(8, {{100}});
      if (sync_before) sync_block();
      increment_shared(8);
      if (sync_after) sync_block();
      const uint32_t total = load_shared<1>(8).at[0];
      EXPECT_TRUE(!sync_after || total == 164);
    });
  };
  EXPECT_EQ(count(true, true), "");
  EXPECT_THAT(count(false, true), HasSubstr("a barrier is missing"));
  EXPECT_THAT(count(true, false), HasSubstr("a barrier is missing"));
}

// The positions are those of the manual's section "Matrix Fragments for mma.m16n8k16 with floating point
// type", element by element.
TEST(Simulator, MultipliesFragmentsAsTheManualLaysThemOut) {
  std::mt19937 random(1);
  float a[16][16];
  float b[16][8];
  for (auto& row : a) std::ranges::generate(row, [&] { return static_cast<float>(random() % 200) - 99; });
  for (auto& row : b) std::ranges::generate(row, [&] { return static_cast<float>(random() % 200) - 99; });
  for (const Half format : {Half::f16, Half::bf16}) {
    const auto body = [&](int thread) {
      const int group = thread % 32 >> 2;
      const int in_group = thread % 4;
      const auto a_at = [&](int i) {
        return a[i < 2 || (4 <= i && i < 6) ? group : group + 8][in_group * 2 + (i & 1) + (i >= 4 ? 8 : 0)];
      };
      const auto b_at = [&](int i) { return b[in_group * 2 + (i & 1) + (i >= 2 ? 8 : 0)][group]; };
      Words<4> left{};
      for (int i = 0; i < 4; ++i) left.at[i] = pack(format, a_at(2 * i), a_at(2 * i + 1));
      float sums[4] = {0, 1, 2, 3};
      mma(format, sums, left, pack(format, b_at(0), b_at(1)), pack(format, b_at(2), b_at(3)));
      for (int i = 0; i < 4; ++i) {
        auto expected = static_cast<float>(i);
        for (int k = 0; k < 16; ++k)
          expected += a[i < 2 ? group : group + 8][k] * b[k][in_group * 2 + (i & 1)];
        EXPECT_EQ(sums[i], expected);
      }
    };
    EXPECT_EQ(fault_of(body), "");
  }
}

TEST(Simulator, LoadsMatricesAsTheManualLaysThemOut) {
  // An element reads 0xMRC in hexadecimal: matrix, row, column. The rows lie in reverse.
  std::array<Words<4>, 64> plain{};
  std::array<Words<4>, 64> transposed{};
  const auto body = [&](int thread) {
    const int offset = (63 - thread) * 16;
    const uint32_t row = (thread % 32 / 8 << 8 | thread % 8 << 4) * 0x10001U;
    store_shared<4>(offset, {row + 0x10000, row + 0x30002, row + 0x50004, row + 0x70006});
    sync_warp();
    plain[thread] = load_matrices(offset);
    transposed[thread] = load_matrices_transposed(offset);
  };
  const int64_t conflicts = simulator::counts().bank_conflicts;
  ASSERT_EQ(fault_of(body), "");
  EXPECT_EQ(simulator::counts().bank_conflicts, conflicts);
  EXPECT_THAT(plain[0].at, testing::ElementsAre(0x00010000, 0x01010100, 0x02010200, 0x03010300));
  EXPECT_EQ(plain[3].at[0], 0x00070006);
  EXPECT_EQ(plain[4].at[1], 0x01110110);
  EXPECT_EQ(plain[32 + 30].at[3], 0x03750374);
  EXPECT_EQ(transposed[0].at[0], 0x00100000);
  EXPECT_EQ(transposed[3].at[0], 0x00700060);
  EXPECT_EQ(transposed[4].at[1], 0x01110101);
  EXPECT_EQ(transposed[32 + 30].at[3], 0x03570347);

  ASSERT_EQ(fault_of([](int thread) { load_matrices(thread % 8 * 128); }), "");
  EXPECT_EQ(simulator::counts().bank_conflicts, conflicts + 2 * 4 * 7);
}

TEST(Simulator, SharedMemoryStartsAsNanInEachBlock) {
  const auto body = [](int thread) {
    const auto low = static_cast<uint16_t>(load_shared<1>(4 * thread).at[0]);
    EXPECT_TRUE(std::isnan(unpack(Half::f16, low)) && std::isnan(unpack(Half::bf16, low)));
    store_shared<1>(4 * thread, {0});
  };
  EXPECT_EQ(fault_of(body, {2}), "");
}

TEST(Simulator, CopiesLandByGroupAndFillWithZeros) {
  const auto body = [](int read_early) {
    return [=](int thread) {
      copy_async<8>(16 * thread, &kSource[2], true);
      commit_copies();
      copy_async<4>(16 * thread + 8, nullptr, false);
      commit_copies();
      copy_async<4>(16 * thread + 12, &kSource[7], true);
      wait_for_copies<1>();
      EXPECT_EQ(load_shared<2>(16 * thread).at[1], 13);
      if (read_early == 1) load_shared<1>(16 * thread + 8);
      wait_for_copies<0>();
      if (read_early == 2) load_shared<1>(16 * thread + 12);  // it was never committed
      commit_copies();
      wait_for_copies<0>();
      const Words<4> all = load_shared<4>(16 * thread);
      EXPECT_THAT(all.at, testing::ElementsAre(12, 13, 0, 17));
    };
  };
  EXPECT_EQ(fault_of(body(0)), "");
  EXPECT_THAT(fault_of(body(1)), HasSubstr("not waited for"));
  EXPECT_THAT(fault_of(body(2)), HasSubstr("not waited for"));
  EXPECT_THAT(fault_of([](int thread) { copy_async<16>(16 * thread, &kSource, true); }),
              HasSubstr("ended with a copy"));
}

TEST(Simulator, CatchesEachMissingStepOfAPipelineInAnyOrder) {
  enum Omit { nothing, wait, first_barrier, second_barrier };
  const auto body = [](Omit omit) {
    return [=](int thread) {
      for (int round = 0; round < 2; ++round) {
        copy_async<16>(16 * thread, &kSource[4 * round], true);
        commit_copies();
        if (omit != wait) wait_for_copies<0>();
        if (omit != first_barrier) sync_block();
        const uint32_t seen = load_shared<1>(16 * (63 - thread)).at[0];
        EXPECT_TRUE(omit != nothing || seen == kSource[4 * round]);
        if (omit != second_barrier) sync_block();
      }
    };
  };
  for (uint32_t seed = 1; seed <= 8; ++seed) {
    simulator::seed(seed);
    EXPECT_EQ(fault_of(body(nothing)), "");
    EXPECT_THAT(fault_of(body(wait)), HasSubstr("not waited for"));
    EXPECT_THAT(fault_of(body(first_barrier)), HasSubstr("a barrier is missing"));
    EXPECT_THAT(fault_of(body(second_barrier)), HasSubstr("a barrier is missing"));
  }
}

TEST(Simulator, OnlyABarrierOrdersMemoryAndAWarpsOnlyItsOwn) {
  const auto body = [](int partner, bool barrier) {
    return [=](int thread) {
      store_shared<1>(4 * thread, {1});
      barrier ? sync_warp() : void(ballot(true));
      load_shared<1>(4 * (thread ^ partner));
    };
  };
  EXPECT_EQ(fault_of(body(1, true)), "");
  EXPECT_THAT(fault_of(body(1, false)), HasSubstr("a barrier is missing"));
  EXPECT_THAT(fault_of(body(32, true)), HasSubstr("a barrier is missing"));
  EXPECT_THAT(fault_of([](int) { store_shared<1>(0, {1}); }), HasSubstr("another thread's write"));
}

TEST(Simulator, ChecksBoundsAndAlignment) {
  EXPECT_THAT(fault_of([](int) { load_shared<1>(1024); }),
              AllOf(HasSubstr("out of bounds"), HasSubstr("primitives_test.cpp")));
  EXPECT_THAT(fault_of([](int) { store_shared<1>(-4, {}); }), HasSubstr("out of bounds"));
  EXPECT_THAT(fault_of([](int) { load_shared<4>(8); }), HasSubstr("misaligned"));
  EXPECT_THAT(fault_of([](int) { load_matrices(8); }), HasSubstr("misaligned"));
  EXPECT_THAT(fault_of([](int) { copy_async<16>(4, &kSource, true); }), HasSubstr("misaligned"));
  EXPECT_THAT(fault_of([](int) { copy_async<16>(0, &kSource[1], true); }), HasSubstr("source is misaligned"));
  EXPECT_THAT(fault_of([](int) { shuffle(0, 32); }), HasSubstr("no lane 32"));
  EXPECT_THAT(fault_of([](int) {}, {0}), HasSubstr("cannot launch"));
  EXPECT_THAT(fault_of([](int) {}, {1, 65536}), HasSubstr("cannot launch"));
}

TEST(Simulator, NamesADeadlockAndADivergentBarrier) {
  const auto one_leaves = [](int thread) {
    if (thread != 40) sync_block();
  };
  EXPECT_THAT(fault_of(one_leaves), AllOf(HasSubstr("deadlock"), HasSubstr("thread 40 on, each has ended")));
  EXPECT_THAT(fault_of([](int thread) { thread == 0 ? sync_block() : sync_warp(); }), HasSubstr("deadlock"));
  const auto two_barriers = [](int thread) {
    if (thread < 32) sync_block();
    if (thread >= 32) sync_block();
  };
  EXPECT_THAT(fault_of(two_barriers), HasSubstr("divergent sync_block"));
  EXPECT_THAT(fault_of([](int thread) { thread % 2 ? shuffle(0, 0) : ballot(true); }),
              HasSubstr("divergent"));
}

#ifdef __SANITIZE_ADDRESS__
TEST(SimulatorDeathTest, AsanSeesAKernelReadPastGlobalMemory) {
  const std::vector<uint32_t> global(63);
  const auto body = [data = global.data()](int thread) { store_shared<1>(4 * thread, {data[thread]}); };
  EXPECT_DEATH(fault_of(body), "heap-buffer-overflow");
  const auto copy = [data = global.data()](int thread) {
    copy_async<4>(4 * thread, data + thread, true);
    commit_copies();
    wait_for_copies<0>();
  };
  EXPECT_DEATH(fault_of(copy), "heap-buffer-overflow");
}
#endif

}  // namespace
}  // namespace farspan::cuda
