#include "plan/plan.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "parallel/wire.h"
#include "plan/disk_options.h"
#include "platform/host_limits.h"
#include "support/refuses.h"
#include "support/tiny_checkpoint.h"

namespace farspan {
namespace {

constexpr int64_t kGibibyte = 1024 * kMebibyte;

// The shape of SmolLM2-135M, with so many weights in bfloat16.
ModelSpec dense_spec(int64_t weights = 135'000'000) {
  ModelSpec spec;
  spec.model_type = "llama";
  spec.max_positions = 8192;
  spec.tracks.assign(30, {.heads = 3, .key_width = 64, .value_width = 64});
  spec.weights = {.stored_bytes = 2 * weights, .common_values = weights, .bf16_values = weights};
  spec.scratch_bytes_per_token = 32768;
  return spec;
}

Machine machine_with(int64_t memory) {
  return {.threads = 8, .available_memory = memory, .instruction_set = "baseline"};
}

Plan roomy_plan(const EngineOptions& options, const ModelSpec& spec = dense_spec()) {
  return make_plan(options, spec, machine_with(64 * kGibibyte));
}

int64_t cache_bytes(const Plan& plan) { return plan.cache.page_manager.pages * plan.layout.page_bytes; }

TEST(Plan, RefusesAGpuForRecurrentStateAndForDraftHeads) {
  ModelSpec spec = dense_spec();
  spec.states = {convolution_state(4, 64)};
  EXPECT_TRUE(
      refuses([&] { roomy_plan({.device = "cuda"}, spec); }, {"llama", "'cuda'", "linear attention"}));
  EXPECT_TRUE(refuses([] { roomy_plan({.device = "cuda", .speculative = "mtp"}); }, {"'mtp'", "'cuda'"}));
}

TEST(Plan, ChoosesFormatsByTheOptions) {
  struct Case {
    EngineOptions options;
    std::string_view weights, cache, precision;
  };
  const Case cases[] = {{{}, "12-bit", "12-bit", "12-bit"},
                        {{.dtype = "float16"}, "16-bit", "16-bit", "16-bit"},
                        {{.dtype = "float32"}, "float32", "float32", "float32"},
                        {{.dtype = "float32", .kv_cache_dtype = "fp8"}, "float32", "fp8", "fp8"},
                        {{.kv_cache_dtype = "float16"}, "12-bit", "16-bit", "12-bit"},
                        {{.kv_cache_dtype = "int8"}, "12-bit", "int8", "int8"},
                        {{.quantization = "int8"}, "int8", "12-bit", "int8"},
                        {{.kv_cache_dtype = "fp8", .quantization = "int8"}, "int8", "fp8", "fp8"}};
  for (const auto& [options, weights, cache, precision] : cases) {
    const Plan plan = roomy_plan(options);
    EXPECT_EQ(name_of(plan.formats.weights), weights);
    EXPECT_EQ(name_of(plan.layout.tracks.back().format), cache);
    EXPECT_EQ(plan.precision, precision);
  }
}

TEST(Plan, KeepsSixteenBitsWhereTwelveWouldLoseMore) {
  ModelSpec fine = dense_spec();
  fine.weights.bf16_values = 0;
  EXPECT_EQ(roomy_plan({}, fine).formats.weights, WeightFormat::bits16);
  ModelSpec routed = dense_spec();
  routed.has_experts = true;
  EXPECT_EQ(roomy_plan({}, routed).precision, "16-bit");
  const Machine reference{.available_memory = kGibibyte, .instruction_set = "reference"};
  EXPECT_EQ(make_plan({}, dense_spec(), reference).precision, "16-bit");
}

TEST(Plan, TheDefaultCacheFitsBesideTheWeights) {
  const EngineOptions options{.dtype = "float16"};
  const Plan small = make_plan(options, dense_spec(), machine_with(kGibibyte));
  EXPECT_EQ(small.backend.packing, Packing::at_load);
  EXPECT_GT(cache_bytes(small), 200 * kMebibyte);
  EXPECT_LT(cache_bytes(small) + 270'000'000 + 400 * kMebibyte, kGibibyte);

  const Plan large = make_plan(options, dense_spec(600'000'000), machine_with(kGibibyte));
  EXPECT_EQ(large.backend.packing, Packing::at_each_use);
  EXPECT_LE(cache_bytes(large), 256 * kMebibyte);
}

TEST(Plan, GivenLimitsReplaceThoseOfTheMachine) {
  const Plan free = roomy_plan({});
  EXPECT_EQ(free.backend.threads, 8);
  EXPECT_EQ(free.max_model_len, 8192);
  EXPECT_EQ(free.memory_reserve, kGibibyte);

  const Plan bound = roomy_plan(
      {.threads = 3, .max_num_seqs = 5, .max_num_batched_tokens = 100, .kv_memory = 64 * kMebibyte});
  EXPECT_EQ(bound.backend.threads, 3);
  EXPECT_EQ(bound.scheduler.max_sequences, 5);
  EXPECT_EQ(bound.scheduler.max_step_tokens, 100);
  EXPECT_EQ(bound.scheduler.cache.pages, 64 * kMebibyte / bound.layout.page_bytes);
  EXPECT_EQ(bound.memory_reserve, std::nullopt);
  EXPECT_THAT(roomy_plan({.kv_memory = 1000}).cache.shortfall, testing::HasSubstr("one page of 128 tokens"));
}

Digest key_of(EngineOptions options) {
  const ScratchFolder folder;
  options.kv_dir = folder.path();
  ModelSpec spec = dense_spec();
  spec.tracks.resize(1);
  Plan plan = roomy_plan(options, spec);
  plan.processor = "processor";
  const CacheOrigin origin{{0, options.tensor_parallel_size}, "weights\n", "config"};
  return DiskTier(plan.layout, {.kv_dir = folder.path(), .identity = disk_identity(plan, origin)}).key();
}

// Users' folders hold entries under such keys. Only a new arithmetic version may change them.
TEST(DiskKey, IsThatOfExistingFolders) {
  EXPECT_EQ(key_of({}),
            Digest::of("format 1\narithmetic 5 processor 12\nweights\nconfig\n12-bit 128 76800 1"));
  EXPECT_EQ(
      key_of({.dtype = "float16", .tensor_parallel_size = 2}),
      Digest::of("format 1\narithmetic 5 processor 16, rank 0 of 2\nweights\nconfig\n16-bit 128 101376 1"));
}

TEST(DiskKey, IgnoresTheOptionsThatTheTableLeavesOut) {
  const EngineOptions changed{.threads = 3,
                              .max_model_len = 100,
                              .max_num_seqs = 2,
                              .max_num_batched_tokens = 32,
                              .kvcache_block_size = 16,
                              .enable_prefix_caching = false,
                              .kv_memory = kGibibyte,
                              .kv_disk = kGibibyte,
                              .enable_cpu_offload = true,
                              .num_gpu_blocks = 2,
                              .gpu_memory_utilization = 0.5,
                              .enforce_eager = true,
                              .tensor_parallel_size = 2,
                              .launcher = {"srun"},
                              .speculative = "ngram"};
  EngineOptions keyed;
  for (const Option& option : kOptions) {
    if (option.disk_key != Option::DiskKey::no)
      std::visit([&](auto member) { keyed.*member = changed.*member; }, option.member);
  }
  EXPECT_EQ(key_of(changed), key_of(keyed));
  EXPECT_NE(key_of(changed), key_of({}));
}

TEST(DiskKey, TakesALiteralOptionOnlyWhenItIsSet) {
  auto table = kOptions;
  for (Option& option : table) option.disk_key = Option::DiskKey::literal;
  EXPECT_EQ(literal_disk_key({}, table), "");
  EXPECT_EQ(literal_disk_key({.threads = 3, .speculative = "ngram"}, table),
            "\nthreads=3\nspeculative=ngram");
}

TEST(Options, ARefusalNamesTheOptionAndWhatItTakes) {
  const std::pair<EngineOptions, const char*> cases[] = {
      {{.dtype = ""}, "dtype must be 'auto', 'bfloat16', 'float16' or 'float32', got ''"},
      {{.threads = 0}, "threads must be from 1 to 1024, got 0"},
      {{.kvcache_block_size = 48}, "kvcache_block_size must be a power of two from 16 to 4096, got 48"},
      {{.kv_dir = ""}, "kv_dir must be the path of a folder"},
      {{.device = "cuda", .num_gpu_blocks = 0}, "num_gpu_blocks must be from 1 to 16777216, got 0"},
      {{.gpu_memory_utilization = 1.5}, "gpu_memory_utilization must be above 0 and at most 1, got 1.5"},
      {{.quantization = "fp8"},
       "quantization must be 'int8' or unset, got 'fp8'; a quantised checkpoint needs none"},
      {{.speculative = ""}, "speculative must be 'ngram', 'mtp' or unset, got ''"}};
  for (const auto& refused : cases) {
    EXPECT_THAT([&] { return ParsedOptions(refused.first); },
                testing::ThrowsMessage<std::invalid_argument>(testing::StrEq(refused.second)));
  }
  EXPECT_NO_THROW(ParsedOptions(EngineOptions{.num_gpu_blocks = 0}));
}

TEST(Options, ReachTheRanksWhole) {
  EngineOptions sent{
      .dtype = "float32", .threads = 3, .kv_dir = "kv", .launcher = {"a", "b"}, .speculative = "ngram"};
  auto received = decode<EngineOptions>(encode(sent));
  EXPECT_EQ(fields_of(received), fields_of(sent));
  EXPECT_EQ(received.launcher, sent.launcher);
}

}  // namespace
}  // namespace farspan
