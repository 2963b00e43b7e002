#include "backends/cuda/runtime/gpu.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <thread>
#include <vector>

#include "backends/cuda/simulator.h"
#include "support/refuses.h"

namespace farspan::cuda {
namespace {

using Ints = std::vector<int32_t>;

Ints random_ints(int64_t count, uint32_t seed) {
  Ints ints(count);
  std::ranges::generate(ints, std::minstd_rand(seed));
  return ints;
}

Ints downloaded(Gpu& gpu, const void* from, int64_t count) {
  Ints ints(count);
  gpu.download(ints.data(), from, 4 * count);
  return ints;
}

// The buffers hold 16 MiB each.
TEST(CudaGpu, UploadsOfAnySizeSurviveTheirSources) {
  Gpu gpu(0);
  gpu.enter([&] {
    const Ints all = random_ints(15'000'000, 1);
    const Reservation memory(4 * std::ssize(all), &gpu.memory());
    int64_t done = 0;
    for (const int64_t count : {1, 0, 3'000'000, 2'000'000, 63, 8'999'936, 1'000'000}) {
      Ints part(all.begin() + done, all.begin() + done + count);
      gpu.upload(memory.data() + 4 * done, part.data(), 4 * count);
      std::ranges::fill(part, 0);
      done += count;
    }
    EXPECT_TRUE(downloaded(gpu, memory.data(), std::ssize(all)) == all);
  });
}

TEST(CudaGpu, CopiesAndZeroesInOrderAndSmallUploadsDoNotWait) {
  Gpu gpu(0);
  gpu.enter([&] {
    const Reservation memory(24, &gpu.memory());
    const int64_t waits = simulator::counts().waits;
    gpu.upload(memory.data(), Ints{1, 2, 3}.data(), 12);
    gpu.copy(memory.data() + 12, memory.data(), 12);
    gpu.zero(memory.data() + 4, 12);
    EXPECT_EQ(simulator::counts().waits, waits);
    EXPECT_EQ(downloaded(gpu, memory.data(), 6), (Ints{1, 0, 0, 0, 2, 3}));
  });
}

TEST(CudaGpu, UploadsAConstantOnce) {
  Gpu gpu(0);
  gpu.enter([&] {
    Ints ints = random_ints(6, 2);
    const Tensor values = Tensor::dense(ints.data(), DType::i32, {2, 3});
    const int64_t sent = simulator::counts().bytes_to_gpu;
    const Tensor constant = gpu.constant(values);
    EXPECT_EQ(gpu.constant(values).data, constant.data);
    EXPECT_EQ(simulator::counts().bytes_to_gpu, sent + 24);
    EXPECT_EQ(downloaded(gpu, constant.data, 6), ints);
    EXPECT_EQ(downloaded(gpu, gpu.constant(values.slice(0, 0, 1)).data, 3),
              Ints(ints.begin(), ints.end() - 3));
    EXPECT_FALSE(gpu.constant({}));
  });
}

TEST(CudaGpu, WorkOnACallersStreamFollowsThatOnAnEarlierOne) {
  Gpu gpu(0);
  std::optional<Reservation> memory;
  gpu.enter([&] { memory.emplace(16, &gpu.memory()); });
  for (int32_t i = 0; i < 4; ++i) {
    runtime::OwnStream stream;
    gpu.enter([&] {
      if (i != 2) stream = runtime::make_stream();
      gpu.use_stream(stream.get());
      gpu.upload(memory->data() + 4 * i, &i, 4);
    });
  }
  gpu.enter([&] {
    gpu.use_stream(nullptr);
    EXPECT_EQ(downloaded(gpu, memory->data(), 4), (Ints{0, 1, 2, 3}));
  });
}

TEST(CudaGpu, ARecordingReplaysOnNewValuesAndAFailedOneDoesNoHarm) {
  Gpu gpu(0);
  gpu.enter([&] {
    const Reservation memory(8, &gpu.memory());
    const auto copy = [&] { gpu.copy(memory.data() + 4, memory.data(), 4); };
    const auto fail = [&] {
      copy();
      throw std::invalid_argument("midway");
    };
    EXPECT_TRUE(refuses([&] { gpu.record(fail); }, {"midway"}));
    const std::unique_ptr<Recording> recording = gpu.record(copy);
    for (const int32_t value : {5, 6}) {
      gpu.upload(memory.data(), &value, 4);
      recording->replay();
      EXPECT_EQ(downloaded(gpu, memory.data(), 2), (Ints{value, value}));
    }
  });
}

TEST(CudaGpu, GoesOnAfterRunningOutOfMemory) {
  Gpu gpu(0);
  gpu.enter([&] {
    EXPECT_TRUE(refuses<OutOfDeviceMemory>([&] { gpu.memory().allocate(2 * gpu.info().total_bytes); },
                                           {"out of GPU memory", "MiB are free"}));
    const Reservation memory(4, &gpu.memory());
    gpu.zero(memory.data(), 4);
    EXPECT_EQ(downloaded(gpu, memory.data(), 1), Ints{0});
  });
}

TEST(CudaGpu, LeavesAThreadWithoutAGpuSo) {
  std::thread([] {
    {
      Gpu gpu(0);
      gpu.enter([] { EXPECT_EQ(runtime::select(0), 0); });
      EXPECT_THROW(gpu.enter([] { throw std::invalid_argument(""); }), std::invalid_argument);
    }
    EXPECT_EQ(runtime::select(runtime::kNoGpu), runtime::kNoGpu);
  }).join();
}

TEST(CudaGpu, SeveralWorkAtOnceEachFromChangingThreads) {
  const auto work = [](uint32_t seed) {
    Gpu gpu(0);
    std::optional<Reservation> memory;
    std::unique_ptr<Recording> recording;
    const auto on_new_thread = [&](FunctionRef<void()> body) {
      std::thread([&] { gpu.enter(body); }).join();
    };
    for (uint32_t round = 0; round < 20; ++round) {
      const Ints ints = random_ints(100, seed + round);
      on_new_thread([&] {
        memory.emplace(800, &gpu.memory());
        gpu.upload(memory->data(), ints.data(), 400);
        recording = gpu.record([&] { gpu.copy(memory->data() + 400, memory->data(), 400); });
      });
      on_new_thread([&] { recording->replay(); });
      on_new_thread([&] { EXPECT_EQ(downloaded(gpu, memory->data() + 400, 100), ints); });
    }
  };
  const std::jthread threads[] = {std::jthread(work, 100), std::jthread(work, 200), std::jthread(work, 300)};
}

}  // namespace
}  // namespace farspan::cuda
