// Whole engines with device="cuda", beside the CPU's and beside each other.

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/cuda/simulator.h"
#include "backends/harness.h"
#include "engine/counting_constraint.h"
#include "engine/harness.h"
#include "farspan/engine.h"

namespace farspan::test {
namespace {

struct GpuModel {
  const char* name;
  Family family;
  const char* kv_cache_dtype = "auto";
};

void PrintTo(const GpuModel& model, std::ostream* out) { *out << model.name; }

EngineOptions on(const char* device, EngineOptions options) {
  options.device = device;
  options.threads = 1;
  options.max_model_len = 4096;
  if (options.max_num_seqs == EngineOptions().max_num_seqs) options.max_num_seqs = 4;
  return options;
}

// By token, ascending.
std::vector<double> errors_of(const Values& logits, const Values& expected) {
  std::vector<double> errors;
  for (size_t first = 0; first < expected.size(); first += kTinyVocabulary) {
    const auto row = [&](const Values& all) { return Values(&all.at(first), &all[first] + kTinyVocabulary); };
    errors.push_back(relative_error(row(logits), row(expected)));
    if (std::isnan(errors.back())) errors.back() = INFINITY;
  }
  std::ranges::sort(errors);
  return errors;
}

class CudaEngine : public testing::TestWithParam<GpuModel> {
 protected:
  Engine open(EngineOptions options = {}, const char* device = "cuda") const {
    options.kv_cache_dtype = GetParam().kv_cache_dtype;
    return Engine(checkpoint.path(), on(device, options));
  }
  std::vector<Completion> answers(const EngineOptions& options, const std::vector<Job>& jobs) const {
    Engine engine = open(options);
    return run_together(engine, jobs);
  }
  static void expect_same(const std::vector<Completion>& left, const std::vector<Completion>& right) {
    for (size_t i = 0; i < left.size(); ++i) EXPECT_TRUE(same(left[i], right[i])) << i;
  }

  TinyCheckpoint checkpoint{GetParam().family};
};

using CudaEngineOfEach = CudaEngine;

// Past HCA's first entry, and with indexers that have to choose.
TEST_P(CudaEngineOfEach, Float32AgreesWithTheCpu) {
  const Tokens tokens = tiny_tokens(136);
  const Values expected = open({.dtype = "float32"}, "cpu").logits(tokens);
  const std::vector<double> errors =
      errors_of(open({.dtype = "float32", .max_num_batched_tokens = 100}).logits(tokens), expected);
  // A value that lies between two codes of an FP8 cache may go either way.
  const bool coded = std::string_view(GetParam().kv_cache_dtype) == "fp8";
  EXPECT_LT(coded ? errors[errors.size() / 2] : errors.back(), 5e-5);
}

// The median, since an indexer or a router may choose otherwise at a near tie.
TEST_P(CudaEngineOfEach, SixteenBitsAreAsCloseToFloat32AsTheCpus) {
  const Tokens tokens = tiny_tokens(136);
  const Values exact = open({.dtype = "float32"}, "cpu").logits(tokens);
  const double of_cpu = errors_of(open({}, "cpu").logits(tokens), exact)[68];
  const double of_gpu = errors_of(open().logits(tokens), exact)[68];
  EXPECT_LT(of_gpu, 4 * of_cpu);
}

TEST_P(CudaEngineOfEach, GraphsChunksAndOffloadChangeNoBit) {
  const std::vector<Job> jobs{{tiny_tokens(29, 1), sampled(1, 7)}, {tiny_tokens(5, 2), sampled(2, 4)}};
  const std::vector<Completion> eager = answers({.kvcache_block_size = 16, .enforce_eager = true}, jobs);
  expect_same(answers({.max_num_batched_tokens = 18, .kvcache_block_size = 16}, jobs), eager);
  expect_same(answers({.enable_cpu_offload = true, .num_gpu_blocks = 2}, jobs), eager);
}

TEST_P(CudaEngineOfEach, PaddingNineDecodesToSixteenChangesNoBit) {
  std::vector<Job> jobs;
  for (uint32_t i = 0; i < 9; ++i)
    jobs.push_back({tiny_tokens(1, i), {.temperature = 0, .max_tokens = 2, .logprobs = 0}});
  expect_same(answers({.max_num_seqs = 9}, jobs), answers({.max_num_seqs = 9, .enforce_eager = true}, jobs));
}

INSTANTIATE_TEST_SUITE_P(, CudaEngineOfEach,
                         testing::Values(GpuModel{"Qwen3", Family::qwen3},
                                         GpuModel{"Moe", Family::qwen3_moe, "fp8"},
                                         GpuModel{"V3", Family::deepseek_v3},
                                         GpuModel{"V32", Family::deepseek_v32},
                                         GpuModel{"V4", Family::deepseek_v4},
                                         GpuModel{"V4Quantised", Family::deepseek_v4_quantised, "fp8"}),
                         testing::PrintToStringParamName());

using CudaLongContext = CudaEngine;

// Two segments, so that scans come in parts. The simulator would take minutes for that many index lists.
TEST_P(CudaLongContext, SlotsAndTheDiskChangeNoBit) {
  const int64_t stored = GetParam().family == Family::qwen3 || !cuda::simulator::is_present() ? 1152 : 384;
  const std::vector<Job> jobs{{tiny_tokens(stored + 8), sampled(1, 3)}};
  const std::vector<Completion> resident = answers({}, jobs);

  const ScratchFolder folder;
  expect_same(answers({.kv_dir = folder.path(), .num_gpu_blocks = 4}, jobs), resident);

  // All but the last page come back from the disk, into a budget that cannot hold them.
  EngineOptions smallest{.kv_memory = 1, .kv_dir = folder.path(), .num_gpu_blocks = 1};
  try {
    open(smallest);
  } catch (const std::invalid_argument& error) {
    smallest.kv_memory =
        std::stoll(std::string(error.what()).substr(std::strlen("kv_memory must be at least ")));
  }
  Engine engine = open(smallest);
  const std::vector<Completion> restored = run_together(engine, jobs);
  expect_same(restored, resident);
  EXPECT_EQ(restored[0].cached_tokens, stored);
  EXPECT_GT(engine.stats().disk_bytes_read, 0);
  EXPECT_GT(engine.stats().kv_bytes_memory, 0);
}

// Chunks of 27 tokens begin and end within pages of 16, whose other rows must survive.
TEST_P(CudaLongContext, APrefillsPagesGoToTheHostWhole) {
  const std::vector<Job> jobs{{tiny_tokens(70), sampled(1, 2)}};
  EngineOptions options{.max_num_batched_tokens = 27, .kvcache_block_size = 16, .enforce_eager = true};
  const int64_t& sent = cuda::simulator::counts().bytes_to_host;
  const int64_t before = sent;
  const std::vector<Completion> resident = answers(options, jobs);
  const int64_t between = sent;
  options.enable_cpu_offload = true;
  expect_same(answers(options, jobs), resident);
  // DeepSeek-V4's pages are too long for that.
  EXPECT_EQ(sent - between > between - before, GetParam().family != Family::deepseek_v4_quantised);
}

INSTANTIATE_TEST_SUITE_P(, CudaLongContext,
                         testing::Values(GpuModel{"Qwen3", Family::qwen3},
                                         GpuModel{"V32", Family::deepseek_v32},
                                         GpuModel{"V4Quantised", Family::deepseek_v4_quantised, "fp8"}),
                         testing::PrintToStringParamName());

using CudaLooking = CudaEngine;

TEST_P(CudaLooking, HooksSeeAndPatchWhatTheyDoOnTheCpu) {
  const auto watched = [&](const char* device) {
    Engine engine = open({.dtype = "float32"}, device);
    std::map<std::string, Values> seen;
    engine.add_hook("*", [&](const Tap& tap) {
      if (tap.value.dtype != DType::f32) return false;
      const std::span values(tap.value.at<float>(), tap.value.shape.elements());
      Values& all = seen[std::string(tap.name)];
      all.insert(all.end(), values.begin(), values.end());
      return false;
    });
    engine.add_hook(GetParam().family == Family::qwen3 ? "qkv" : "q_roped", [](const Tap& tap) {
      for (float& value : std::span(tap.value.at<float>(), tap.value.shape.elements())) value *= 1.5F;
      return true;
    });
    engine.generate(tiny_tokens(9), {.temperature = 0, .max_tokens = 4});
    return seen;
  };
  const std::map<std::string, Values> seen = watched("cuda");
  const std::map<std::string, Values> expected = watched("cpu");
  ASSERT_EQ(seen.size(), expected.size());
  for (const auto& [name, values] : expected) EXPECT_LT(relative_error(seen.at(name), values), 5e-5) << name;
}

// Only a step that no hook watches takes the fused ops.
TEST_P(CudaLooking, AHookThatOnlyWatchesChangesNoBit) {
  const auto answer = [&](bool watches) {
    Engine engine = open();
    if (watches) engine.add_hook("out", [](const Tap&) { return false; });
    return engine.generate(tiny_tokens(5), {.temperature = 0, .max_tokens = 3, .logprobs = 4});
  };
  EXPECT_TRUE(same(answer(true), answer(false)));
}

TEST_P(CudaLooking, AttentionMassIsTheCpusAlsoWithOffload) {
  const Tokens tokens = tiny_tokens(40);
  const std::vector<int32_t> starts{0, 7, 30};
  const Values expected = open({.dtype = "float32"}, "cpu").attention_mass(tokens, starts, 2);
  for (const bool offload : {false, true}) {
    Engine engine = open({.dtype = "float32", .enable_cpu_offload = offload});
    EXPECT_LT(relative_error(engine.attention_mass(tokens, starts, 2), expected), 5e-5) << offload;
  }
}

INSTANTIATE_TEST_SUITE_P(, CudaLooking,
                         testing::Values(GpuModel{"Qwen3", Family::qwen3},
                                         GpuModel{"V4", Family::deepseek_v4}),
                         testing::PrintToStringParamName());

class CudaQwen : public testing::Test {
 protected:
  Engine open(const EngineOptions& options = {}) const {
    return Engine(checkpoint.path(), on("cuda", options));
  }

  TinyCheckpoint checkpoint;
};

TEST_F(CudaQwen, APrefixHitAPreemptionAndAnAbandonedStepChangeNoBit) {
  const std::vector<Job> jobs{{tiny_tokens(150), sampled(1, 3)}, {tiny_tokens(140), sampled(2, 3)}};
  Engine cold = open({.enable_prefix_caching = false});
  const std::vector<Completion> expected = run_together(cold, jobs);
  for (const bool offload : {false, true}) {
    // The hit ends within a page, whose head is copied.
    Engine engine = open({.kvcache_block_size = 256, .enable_cpu_offload = offload});
    int asked = 0;
    const Interrupt now_and_then = [&] { return ++asked % 4 == 0; };
    EXPECT_TRUE(same(run_together(engine, {jobs[0]}, now_and_then)[0], expected[0]));
    const Completion second = run_together(engine, {jobs[1]}, now_and_then)[0];
    EXPECT_TRUE(same(second, expected[1]));
    EXPECT_EQ(second.cached_tokens, 128);
  }

  const std::vector<Job> growing{{tiny_tokens(14, 1), sampled(1, 6)}, {tiny_tokens(14, 2), sampled(2, 6)}};
  Engine tight = open({.kvcache_block_size = 16, .num_gpu_blocks = 3});
  EXPECT_TRUE(same(run_together(tight, growing)[1], run_together(cold, growing)[1]));
  EXPECT_GT(tight.stats().preemptions, 0);
}

TEST_F(CudaQwen, DrawsUnderAConstraintWhateverItPredicts) {
  Engine engine = open();
  const auto answer = [&](bool predicts, Token error) {
    SamplingParams params = sampled(1, 6);
    params.constraint = std::make_shared<CountingConstraint>(predicts, error);
    return engine.generate(tiny_tokens(5), params);
  };
  const Completion expected = answer(false, 0);
  for (size_t i = 0; i < expected.tokens.size(); ++i)
    EXPECT_TRUE(CountingConstraint::allows(std::span(expected.tokens).first(i), expected.tokens[i]));
  EXPECT_TRUE(same(answer(true, 0), expected));
  EXPECT_EQ(engine.stats().accepted_drafts, 3);
  EXPECT_TRUE(same(answer(true, 1), expected));
  EXPECT_THAT(engine.generate(tiny_tokens(5), {.max_tokens = 1, .logit_bias = {{7, 100}}}).tokens,
              testing::ElementsAre(7));
}

TEST_F(CudaQwen, SaysWhereTheCacheIsAndHowToMakeRoom) {
  Engine resident = open({.num_gpu_blocks = 2});
  EXPECT_EQ(resident.info().kv_capacity_tokens, 256);
  EXPECT_NE(resident.info().device, "cpu");
  resident.generate(tiny_tokens(130), {.max_tokens = 1});
  EXPECT_GT(resident.stats().kv_bytes_device, 0);
  EXPECT_EQ(resident.stats().kv_bytes_memory, 0);
  EXPECT_TRUE(refuses([&] { resident.submit(tiny_tokens(300)); }, {"enable_cpu_offload", "num_gpu_blocks"}));

  Engine offloaded = open({.enable_cpu_offload = true, .num_gpu_blocks = 4});
  offloaded.generate(tiny_tokens(3), {.max_tokens = 1});
  EXPECT_EQ(offloaded.stats().kv_bytes_device,
            4 * 1024 * offloaded.info().kv_bytes_per_token / 2);  // of one layer
  EXPECT_TRUE(refuses([&] { open({.num_gpu_blocks = 0}); }, {"num_gpu_blocks"}));
}

TEST_F(CudaQwen, DecodeReplaysAGraphUnlessEagerOrWatched) {
  const auto replays_of = [](Engine engine, bool hooked) {
    if (hooked) engine.add_hook("qkv", [](const Tap&) { return false; });
    const cuda::simulator::Counts before = cuda::simulator::counts();
    engine.generate(tiny_tokens(3), {.temperature = 0, .max_tokens = 7, .ignore_eos = true});
    return std::pair(cuda::simulator::counts().captures - before.captures,
                     cuda::simulator::counts().replays - before.replays);
  };
  // Six steps of decode, of which the first runs op by op.
  EXPECT_THAT(replays_of(open(), false), testing::Pair(1, 5));
  EXPECT_THAT(replays_of(open(), true), testing::Pair(0, 0));
  EXPECT_THAT(replays_of(open({.enforce_eager = true}), false), testing::Pair(0, 0));
}

TEST_F(CudaQwen, RunningOutOfMemoryNamesTheOptionToChange) {
  if (!cuda::simulator::is_present()) GTEST_SKIP() << "needs the simulator";
  using cuda::runtime::Memory;
  const auto fails = [](const std::function<void()>& action, const char* option) {
    EXPECT_TRUE(refuses<std::bad_alloc>(action, {option}));
  };
  {
    const cuda::simulator::MemoryLimit limit(Memory::device, 1000);
    fails([&] { open(); }, "device=");
  }
  {
    const cuda::simulator::MemoryLimit limit(Memory::device, int64_t{1} << 30);
    fails([&] { open({.num_gpu_blocks = 1 << 16}); }, "num_gpu_blocks");
    fails([&] { open({.enable_cpu_offload = true, .num_gpu_blocks = 1 << 16}); }, "num_gpu_blocks");
  }
  {
    const cuda::simulator::MemoryLimit limit(Memory::pinned, int64_t{64} << 20);
    fails([&] { open({.kv_memory = int64_t{128} << 20, .enable_cpu_offload = true}); }, "kv_memory");
  }
  Engine engine = open({.num_gpu_blocks = 2});
  const auto answer = [&] { engine.generate(tiny_tokens(3), {.max_tokens = 1}); };
  {
    const cuda::simulator::MemoryLimit limit(Memory::device, 1000);
    fails(answer, "max_num_batched_tokens");
  }
  EXPECT_NO_THROW(answer());
}

TEST_F(CudaQwen, AutoChoosesTheCpu) {
  const ModelInfo info = Engine(checkpoint.path()).info();
  EXPECT_EQ(info.device, "cpu");
  EXPECT_THAT(info.device_reason, testing::HasSubstr("device 'cuda'"));
}

}  // namespace
}  // namespace farspan::test
