// Plans for GPUs of any size. They need this back end's page rules, but no GPU.

#include "plan/plan.h"

#include <gmock/gmock.h>

#include <set>

#include "plan/disk_options.h"
#include "plan/gpu_memory.h"
#include "platform/host_limits.h"
#include "support/refuses.h"

namespace farspan::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

constexpr int64_t kGibibyte = 1024 * kMebibyte;
constexpr int64_t kLayers = 48;
constexpr int64_t kLayerOfExperts = 360 * kMebibyte;
constexpr int64_t kBytesPerToken = kLayers * 2048;

// Qwen3-30B-A3B in Q4_K_M.
ModelSpec routed_spec() {
  ModelSpec spec;
  spec.model_type = "qwen3_moe";
  spec.layers = kLayers;
  spec.max_positions = 40960;
  spec.has_experts = true;
  spec.tracks.assign(kLayers, {.heads = 4, .key_width = 128, .value_width = 128});
  constexpr int64_t kBytes = kGibibyte + kLayers * kLayerOfExperts;
  spec.weights = {.stored_bytes = kBytes,
                  .coded_bytes = kBytes,
                  .block_values = 2 * kBytes,
                  .block_bytes = kBytes,
                  .coarse_block_values = 2 * kBytes,
                  .on_device = {kGibibyte, 7 * kGibibyte}};
  spec.weights.experts.assign(kLayers,
                              {{kLayerOfExperts, 7 * kLayerOfExperts}, kLayerOfExperts, kLayerOfExperts});
  spec.scratch_bytes_per_token = 256 << 10;
  spec.activation_bytes_per_token = 64 << 10;
  return spec;
}

ModelSpec dense_spec(int64_t bytes) {
  ModelSpec spec = routed_spec();
  spec.has_experts = false;
  spec.weights = {.stored_bytes = bytes, .common_values = bytes / 2, .on_device = {bytes, 2 * bytes}};
  return spec;
}

Machine machine_with(int64_t gibibytes, int64_t ram = 32 * kGibibyte) {
  return {.threads = 8,
          .available_memory = ram,
          .instruction_set = "baseline",
          .gpu = {{"gpu", gibibytes * kGibibyte, gibibytes * kGibibyte - 400 * kMebibyte}}};
}

Plan gpu_plan(EngineOptions options, const Machine& machine, const ModelSpec& spec = routed_spec()) {
  options.device = "cuda";
  return make_plan(options, spec, machine);
}

int64_t capacity(const Plan& plan) { return plan.cache.page_manager.pages * plan.layout.page_tokens; }

TEST(GpuPlan, TheBudgetIsWhatTheWeightsLeaveOfTheAllowance) {
  const ModelSpec spec = dense_spec(kGibibyte);
  const Plan plan = gpu_plan({.gpu_memory_utilization = 0.5}, machine_with(80), spec);
  const MemoryBudget resident = gpu_budget(plan, spec, 10 * kGibibyte);
  EXPECT_EQ(resident.step_scratch, 2048 * spec.scratch_bytes_per_token);
  EXPECT_EQ(resident.default_cache, (40 - 10 - 1) * kGibibyte - 3 * 128 * kMebibyte);
  EXPECT_EQ(resident.gpu_slots, 0);

  const Plan offloaded = gpu_plan({.enable_cpu_offload = true}, machine_with(80, kGibibyte), spec);
  EXPECT_EQ(offloaded.budget.default_cache, kGibibyte / 2);
  EXPECT_EQ(offloaded.budget.gpu_slots, 8);
}

TEST(GpuPlan, KeepsAsManyExpertsOnTheGpuAsLeaveRoomForAContext) {
  EXPECT_EQ(gpu_plan({}, machine_with(32)).options.n_cpu_moe, 0);
  for (const int64_t gibibytes : {8, 12, 16, 24}) {
    const Plan plan = gpu_plan({}, machine_with(gibibytes));
    const int64_t in_ram = plan.options.n_cpu_moe.value();
    EXPECT_EQ(plan.gpu.shortfall, "");
    EXPECT_GE(capacity(plan), 40960);
    EXPECT_LT(capacity(gpu_plan({.n_cpu_moe = in_ram - 1}, machine_with(gibibytes))), 40960);
    EXPECT_LT((kLayers - in_ram) * kLayerOfExperts + capacity(plan) * kBytesPerToken + 2 * kGibibyte,
              gibibytes * kGibibyte / 10 * 9);
    EXPECT_EQ(plan.weight_memory, in_ram * kLayerOfExperts);
    EXPECT_TRUE(plan.weights_fit && plan.uses_graphs);
  }
}

TEST(GpuPlan, ASmallerCacheLeavesMoreExpertsOnTheGpu) {
  const auto in_ram = [](const EngineOptions& options, int64_t positions = 40960) {
    ModelSpec spec = routed_spec();
    spec.max_positions = positions;
    return gpu_plan(options, machine_with(16), spec).options.n_cpu_moe.value();
  };
  const int64_t for_4k = in_ram({.max_model_len = 4096});
  EXPECT_NEAR(in_ram({}) - for_4k, (40960.0 - 4096) * kBytesPerToken / kLayerOfExperts, 1);
  EXPECT_EQ(in_ram({.kv_memory = 4096 * kBytesPerToken}), for_4k);
  EXPECT_EQ(in_ram({.num_gpu_blocks = 32}), for_4k);
  EXPECT_LT(in_ram({.enable_cpu_offload = true}), for_4k);
  EXPECT_EQ(in_ram({}, 1 << 18), in_ram({}));
  EXPECT_GT(in_ram({.max_model_len = 1 << 16}, 1 << 18), in_ram({}));
}

TEST(GpuPlan, ExpertsInRamAreHeldAsOnTheCpu) {
  const Plan plan = gpu_plan({.threads = 3, .n_cpu_moe = 999}, machine_with(80));
  EXPECT_EQ(plan.options.n_cpu_moe, kLayers);
  EXPECT_EQ(plan.gpu.expert_backend.threads, 3);
  EXPECT_EQ(plan.gpu.expert_formats.activations, Activations::by_block_type);
  EXPECT_EQ(plan.precision, "int8");
  EXPECT_EQ(gpu_plan({.dtype = "float16", .n_cpu_moe = 1}, machine_with(80)).precision, "16-bit");

  // What is pinned leaves the experts their memory.
  const EngineOptions offloaded{.enable_cpu_offload = true, .n_cpu_moe = kLayers};
  const int64_t experts = kLayers * kLayerOfExperts;
  EXPECT_EQ(gpu_plan(offloaded, machine_with(8, experts + 4 * kGibibyte)).cache.budget, 2 * kGibibyte);
  EXPECT_FALSE(gpu_plan(offloaded, machine_with(8, experts)).weights_fit);
  EXPECT_TRUE(refuses([] { gpu_plan({.n_cpu_moe = 1}, machine_with(8), dense_spec(kGibibyte)); },
                      {"n_cpu_moe", "has none"}));
}

TEST(GpuPlan, AShortfallNamesTheOptionsThatWouldHelp) {
  const auto shortfall = [](const EngineOptions& options, const ModelSpec& spec = routed_spec()) {
    return gpu_plan(options, machine_with(8), spec).gpu.shortfall;
  };
  EXPECT_THAT(shortfall({.n_cpu_moe = 10}),
              AllOf(HasSubstr("raise n_cpu_moe"), Not(HasSubstr("utilization"))));
  EXPECT_THAT(shortfall({.dtype = "float32"}), AllOf(HasSubstr("float32"), Not(HasSubstr("n_cpu_moe"))));
  EXPECT_THAT(shortfall({.kv_memory = 7 * kGibibyte}), HasSubstr("lower kv_memory"));
  EXPECT_THAT(shortfall({.num_gpu_blocks = 1000}), HasSubstr("lower num_gpu_blocks"));
  EXPECT_THAT(shortfall({.gpu_memory_utilization = 0.2}), HasSubstr("raise gpu_memory_utilization"));
  EXPECT_THAT(shortfall({}, dense_spec(16 * kGibibyte)),
              AllOf(HasSubstr("quantised"), HasSubstr("device='cpu'"), Not(HasSubstr("offload"))));
  // These weights would load, but leave no room for a page.
  EXPECT_THAT(shortfall({}, dense_spec(6 * kGibibyte)), HasSubstr("enable_cpu_offload"));
  EXPECT_EQ(shortfall({.enable_cpu_offload = true}, dense_spec(6 * kGibibyte)), "");
}

TEST(GpuPlan, TheDiskKeyTellsWhoRunsWhichExpertsAndHow) {
  const auto identity = [](const EngineOptions& options, const char* instruction_set = "baseline") {
    Machine machine = machine_with(80);
    machine.instruction_set = instruction_set;
    const Plan plan = gpu_plan(options, machine);
    return disk_identity(plan, {{}, "weights", "config", true});
  };
  EXPECT_EQ(identity({}), identity({.n_cpu_moe = 0}, "reference"));
  EXPECT_EQ(identity({.n_cpu_moe = kLayers}), identity({.threads = 2, .n_cpu_moe = 999}));
  const std::set<std::string> all{identity({}), identity({.n_cpu_moe = 1}), identity({.n_cpu_moe = 2}),
                                  identity({.dtype = "float16", .n_cpu_moe = 1}),
                                  identity({.dtype = "float16", .n_cpu_moe = 1}, "reference")};
  EXPECT_EQ(all.size(), 5);
}

}  // namespace
}  // namespace farspan::test
