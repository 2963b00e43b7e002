// Measures this machine's limits, and prints them as JSON: the rates of plain fp32 and int16 multiply-adds,
// and the bandwidth of reading memory.
//
//   bench_ceilings THREADS [avx2]

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "backends/cpu/isa/processor.h"
#include "platform/memory.h"

namespace {

using Clock = std::chrono::steady_clock;

struct Ceiling {
  double per_second = 0;
  std::string method;
};

// Returns the seconds that `threads` threads take to run work(0) ... work(items - 1). Items go to whichever
// thread is free, so a slow core holds no other back.
double time_in_parallel(int threads, int64_t items, const std::function<void(int64_t)>& work) {
  std::atomic<int64_t> next = 0;
  std::atomic<int> absent = threads;
  std::vector<Clock::time_point> begins(threads);
  std::vector<Clock::time_point> ends(threads);
  std::vector<std::thread> process_group;
  process_group.reserve(threads);
  for (int t = 0; t < threads; ++t) {
    process_group.emplace_back([&, t] {
      for (--absent; absent > 0;) std::this_thread::yield();
      begins[t] = Clock::now();
      for (int64_t item = next++; item < items; item = next++) work(item);
      ends[t] = Clock::now();
    });
  }
  for (std::thread& thread : process_group) thread.join();
  return std::chrono::duration<double>(*std::max_element(ends.begin(), ends.end()) -
                                       *std::min_element(begins.begin(), begins.end()))
      .count();
}

// Each loop is one block of assembly, so that no compiler can spill or move an accumulator. `step` is
// repeated for every accumulator \r; there are enough of them to hide its latency.
struct Loop {
  const char* name;
  bool supported;
  int64_t multiply_adds;  // per round
  void (*run)(int64_t rounds);
};

#if defined(__x86_64__)

#define FARSPAN_LOOP(name, supported, lanes, step, leave)                                                  \
  Loop {                                                                                                   \
    name, static_cast<bool>(supported), int64_t{12} * (lanes), [](int64_t rounds) {                        \
      asm volatile(                                                                                        \
          ".irp r,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15\n pxor %%xmm\\r, %%xmm\\r\n .endr\n"               \
          ".p2align 6\n 1:\n .irp r,0,1,2,3,4,5,6,7,8,9,10,11\n" step                                      \
          "\n .endr\n"                                                                                     \
          "dec %0\n jnz 1b\n" leave                                                                        \
          : "+r"(rounds)                                                                                   \
          :                                                                                                \
          : "cc", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", \
            "xmm11", "xmm12", "xmm13", "xmm14", "xmm15");                                                  \
    }                                                                                                      \
  }
#define FARSPAN_SSE_LOOP(name, lanes, step) FARSPAN_LOOP(name, true, lanes, step, "")
#define FARSPAN_AVX_LOOP(name, supported, lanes, step) \
  FARSPAN_LOOP(name, supported, lanes, step, "vzeroupper")

std::vector<Loop> fp32_loops() {
  return {
      FARSPAN_AVX_LOOP("AVX-512 vfmadd231ps", __builtin_cpu_supports("avx512f"), 16,
                       "vfmadd231ps %%zmm14, %%zmm15, %%zmm\\r"),
      FARSPAN_AVX_LOOP("AVX2 vfmadd231ps", __builtin_cpu_supports("fma"), 8,
                       "vfmadd231ps %%ymm14, %%ymm15, %%ymm\\r"),
      FARSPAN_SSE_LOOP("SSE2 mulps, addps", 4,
                       "movaps %%xmm14, %%xmm13\n mulps %%xmm15, %%xmm13\n addps %%xmm13, %%xmm\\r"),
  };
}

std::vector<Loop> int16_loops() {
  return {
      FARSPAN_AVX_LOOP("AVX-512 vpdpwssd", __builtin_cpu_supports("avx512vnni"), 32,
                       "vpdpwssd %%zmm14, %%zmm15, %%zmm\\r"),
      FARSPAN_AVX_LOOP("AVX-512 vpmaddwd, vpaddd", __builtin_cpu_supports("avx512bw"), 32,
                       "vpmaddwd %%zmm14, %%zmm15, %%zmm13\n vpaddd %%zmm13, %%zmm\\r, %%zmm\\r"),
      FARSPAN_AVX_LOOP("AVX-VNNI vpdpwssd", farspan::cpu::this_processor().avx_vnni, 16,
                       "%{vex%} vpdpwssd %%ymm14, %%ymm15, %%ymm\\r"),
      FARSPAN_AVX_LOOP("AVX2 vpmaddwd, vpaddd", __builtin_cpu_supports("avx2"), 16,
                       "vpmaddwd %%ymm14, %%ymm15, %%ymm13\n vpaddd %%ymm13, %%ymm\\r, %%ymm\\r"),
      FARSPAN_SSE_LOOP("SSE2 pmaddwd, paddd", 8,
                       "movdqa %%xmm14, %%xmm13\n pmaddwd %%xmm15, %%xmm13\n paddd %%xmm13, %%xmm\\r"),
  };
}

#elif defined(__aarch64__)

#define FARSPAN_ACCUMULATORS "0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19"
#define FARSPAN_LOOP(name, lanes, step)                                                                     \
  Loop {                                                                                                    \
    name, true, int64_t{20} * (lanes), [](int64_t rounds) {                                                 \
      asm volatile(".irp r," FARSPAN_ACCUMULATORS                                                           \
                   ",20,21\n movi v\\r\\().16b, 0\n .endr\n"                                                \
                   ".p2align 6\n 1:\n .irp r," FARSPAN_ACCUMULATORS "\n" step                               \
                   "\n .endr\n"                                                                             \
                   "subs %0, %0, 1\n b.ne 1b"                                                               \
                   : "+r"(rounds)                                                                           \
                   :                                                                                        \
                   : "cc", "v0", "v1", "v2", "v3", "v4", "v5", "v6", "v7", "v8", "v9", "v10", "v11", "v12", \
                     "v13", "v14", "v15", "v16", "v17", "v18", "v19", "v20", "v21");                        \
    }                                                                                                       \
  }

std::vector<Loop> fp32_loops() { return {FARSPAN_LOOP("NEON fmla", 4, "fmla v\\r\\().4s, v20.4s, v21.4s")}; }
std::vector<Loop> int16_loops() {
  return {FARSPAN_LOOP("NEON smlal", 4, "smlal v\\r\\().4s, v20.4h, v21.4h")};
}

#endif

// Returns operations a second, a multiply-add counting as two. Noise only slows a trial, so the best of many
// is kept.
Ceiling arithmetic_ceiling(std::vector<Loop> loops, int threads, bool held_to_avx2) {
  // This leaves out AVX-512 and AVX-VNNI.
  if (held_to_avx2)
    std::erase_if(loops, [](const Loop& loop) { return std::string(loop.name).starts_with("AVX-"); });
  constexpr int kTrials = 30;
  constexpr int64_t kRounds = 20'000;
  const int64_t items = int64_t{256} * threads;
  Ceiling best;
  for (int trial = 0; trial < kTrials; ++trial) {
    for (const Loop& loop : loops) {
      if (!loop.supported) continue;
      const double seconds = time_in_parallel(threads, items, [&](int64_t) { loop.run(kRounds); });
      const double rate = static_cast<double>(2 * loop.multiply_adds * kRounds * items) / seconds;
      if (rate > best.per_second) best = {rate, loop.name};
    }
  }
  return best;
}

constexpr int64_t kLine = 64;
// This size is divisible by 1 to 8 streams, whose starts then fall into different cache sets.
constexpr int64_t kChunk = kLine * 840 * 157;
constexpr std::array<int64_t, 5> kPrefetchDistances{0, 512, 1024, 2048, 4096};

struct ReadPattern {
  int64_t streams = 1;
  int64_t distance = 0;           // in bytes; 0 leaves prefetching to the hardware
  int cache_level = 1;            // that lines are prefetched into
  std::vector<double> seconds{};  // of its passes, ascending
};

// One load brings in a whole line, and leaves the most room for misses in flight.
void read_chunk(const std::byte* chunk, const ReadPattern& pattern) {
  const int64_t distance = pattern.distance;
  const int cache_level = pattern.cache_level;
  const int64_t length = kChunk / pattern.streams;
  for (int64_t offset = 0; offset < length; offset += kLine) {
    for (const std::byte* line = chunk + offset; line < chunk + kChunk; line += length) {
      if (cache_level == 2) {
        __builtin_prefetch(line + distance, 0, 2);
      } else if (distance > 0) {
        __builtin_prefetch(line + distance, 0, 3);
      }
      [[maybe_unused]] const int64_t word = *reinterpret_cast<const volatile int64_t*>(line);
    }
  }
}

// Returns bytes a second, at best and typically. Every pattern is tried once, and the leaders many times
// more.
std::array<Ceiling, 2> memory_ceilings(int threads) {
  const int64_t chunks = std::max(256, 8 * threads);  // 2 GiB or more
  const farspan::Reservation memory(chunks * kChunk + kPrefetchDistances.back());
  time_in_parallel(threads, chunks, [&](int64_t i) { std::memset(memory.data() + i * kChunk, 1, kChunk); });

  std::vector<ReadPattern> patterns;
  for (int64_t streams = 1; streams <= 8; ++streams) {
    for (const int64_t distance : kPrefetchDistances) {
      patterns.push_back({.streams = streams, .distance = distance, .cache_level = 1});
      if (distance > 0) patterns.push_back({.streams = streams, .distance = distance, .cache_level = 2});
    }
  }
  constexpr int kPasses = 12;
  constexpr size_t kLeaders = 6;
  for (int pass = 0; pass < kPasses; ++pass) {
    for (ReadPattern& pattern : patterns) {
      const auto read = [&](int64_t i) { read_chunk(memory.data() + i * kChunk, pattern); };
      pattern.seconds.push_back(time_in_parallel(threads, chunks, read));
      std::sort(pattern.seconds.begin(), pattern.seconds.end());
    }
    std::sort(patterns.begin(), patterns.end(),
              [](const ReadPattern& a, const ReadPattern& b) { return a.seconds[0] < b.seconds[0]; });
    patterns.resize(kLeaders);
  }
  const ReadPattern& best = patterns.front();
  const std::string prefetch =
      best.distance == 0 ? "no software prefetch"
                         : fmt::format("prefetch {} bytes ahead into L{}", best.distance, best.cache_level);
  const auto bytes = static_cast<double>(chunks * kChunk);
  return {{{bytes / best.seconds[0], fmt::format("streams a thread: {}, {}", best.streams, prefetch)},
           {bytes / best.seconds[kPasses / 2], fmt::format("the median of its {} passes", kPasses)}}};
}

std::string to_json(const Ceiling& ceiling) {
  return fmt::format(R"({{"per_second": {:.0f}, "method": "{}"}})", ceiling.per_second, ceiling.method);
}

}  // namespace

int main(int argc, char** argv) {
  const bool held_to_avx2 = argc == 3 && std::string(argv[2]) == "avx2";
  const int threads = argc == 2 || held_to_avx2 ? std::atoi(argv[1]) : 0;
  if (threads < 1) {
    fmt::print(stderr, "usage: bench_ceilings THREADS [avx2]\n");
    return 2;
  }
  const Ceiling fp32 = arithmetic_ceiling(fp32_loops(), threads, held_to_avx2);
  const Ceiling int16 = arithmetic_ceiling(int16_loops(), threads, held_to_avx2);
  const auto [memory, typical] = memory_ceilings(threads);
  fmt::print(R"({{"fp32": {}, "int16": {}, "memory": {}, "memory, typically": {}}})"
             "\n",
             to_json(fp32), to_json(int16), to_json(memory), to_json(typical));
}
