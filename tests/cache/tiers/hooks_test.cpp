// Hooks and attention's mass, on every family, in memory and over the disk.

#include <cmath>
#include <limits>
#include <numeric>
#include <tuple>

#include "cache/tiers/tiered.h"

namespace farspan {
namespace {

// The bytes of each row that a hook is shown, by tap, request and position.
struct Transcript {
  Hook hook(RequestId first_request = 0) {
    return [this, first_request](const Tap& tap) {
      if (std::ranges::count(order, tap.name) == 0) order.emplace_back(tap.name);
      for (int64_t row = 0; row < tap.value.shape[0]; ++row) {
        rows[{std::string(tap.name), tap.requests[row] - first_request, tap.positions[row]}].assign(
            tap.value.at<char>(row), tap.value[row].bytes());
        ++shown;
      }
      return false;
    };
  }

  std::vector<std::string> order;
  std::map<std::tuple<std::string, RequestId, int32_t>, std::string> rows;
  size_t shown = 0;
};

Hook fill_from(int32_t position, float value) {
  return [=](const Tap& tap) {
    for (int64_t row = 0; row < tap.value.shape[0]; ++row) {
      if (tap.positions[row] >= position)
        std::fill_n(tap.value.at<float>(row), tap.value[row].shape.elements(), value);
    }
    return tap.positions.back() >= position;
  };
}

using Hooked = Tiered;

TEST_P(Hooked, ShowEachRowOnceAndChangeNoBit) {
  const std::vector jobs{job_of(300), job_of(140, 1)};
  Engine resident(checkpoint.path(), in_memory());
  const std::vector<Completion> expected = run_together(resident, jobs);
  Transcript whole;
  resident.add_hook("*", whole.hook(2));
  const std::vector<Completion> watched = run_together(resident, jobs);
  EXPECT_EQ(whole.order, resident.taps());
  EXPECT_EQ(whole.shown, whole.rows.size());
  EXPECT_TRUE(whole.rows.contains({"layers.0.x_input", 1, 142}));

  Engine tiered = open({.max_num_batched_tokens = 37, .kv_memory = min_memory()});
  Transcript in_chunks;
  tiered.add_hook("*", in_chunks.hook());
  const std::vector<Completion> offloaded = run_together(tiered, jobs);
  EXPECT_TRUE(in_chunks.rows == whole.rows);
  EXPECT_GT(tiered.stats().disk_bytes_read, 0);
  for (size_t i = 0; i < jobs.size(); ++i) {
    EXPECT_EQ(watched[i].cached_tokens, 0);
    EXPECT_TRUE(same(watched[i], expected[i]));
    EXPECT_TRUE(same(offloaded[i], expected[i]));
  }
}

TEST_P(Hooked, EachPatchTakesEffect) {
  Engine engine(checkpoint.path(), in_memory());
  const Tokens tokens = tiny_tokens(130);
  const std::vector<float> plain = engine.logits(tokens, 1);
  const HookId same_again = engine.add_hook("*", [](const Tap&) { return true; });
  EXPECT_TRUE(engine.logits(tokens, 1) == plain);
  engine.remove_hook(same_again);

  std::map<std::string, std::string> last_of_stage;
  for (const std::string& name : engine.taps()) last_of_stage[name.substr(name.rfind('.') + 1)] = name;
  for (const auto& [stage, name] : last_of_stage) {
    const HookId hook = engine.add_hook(name, [](const Tap& tap) {
      if (tap.value.dtype == DType::f32) return fill_from(0, 0.25F)(tap);
      for (int64_t i = 0; i < tap.value.shape.elements(); ++i)
        tap.value.at<int32_t>()[i] = static_cast<int32_t>(tap.name.ends_with("experts") ? 0 : -1);
      return true;
    });
    EXPECT_FALSE(engine.logits(tokens, 1) == plain) << name;
    engine.remove_hook(hook);
  }
}

TEST_P(Hooked, WhatFollowsAPatchIsNeverReused) {
  const Job job = job_of(400);
  const Completion expected = cold(job);
  const EngineOptions options{.max_num_batched_tokens = 100, .kvcache_block_size = 256};
  for (const EngineOptions& where : {in_memory(options), on_disk(options)}) {
    Engine engine(checkpoint.path(), where);
    // Rows after the patched step are computed from it, though they are not patched themselves.
    const HookId hook = engine.add_hook("layers.0.x_normed", [](const Tap& tap) {
      return tap.positions[0] <= 230 && fill_from(230, 1)(tap);
    });
    EXPECT_FALSE(same(answer(engine, job), expected));
    engine.remove_hook(hook);
    const Completion next = where.kv_dir ? after_restart(job) : answer(engine, job);
    EXPECT_TRUE(same(next, expected));
    EXPECT_EQ(next.cached_tokens, 128);
  }
}

TEST_P(Hooked, AnExceptionAbandonsTheStep) {
  const Job job = job_of(200);
  Engine engine = open({.max_num_batched_tokens = 64, .kv_memory = min_memory()});
  const HookId hook = engine.add_hook("layers.1.attn_out", [](const Tap& tap) {
    if (tap.positions.back() > 150) throw std::runtime_error("from the hook");
    return false;
  });
  EXPECT_TRUE(refuses<std::runtime_error>([&] { answer(engine, job); }, {"from the hook"}));
  EXPECT_EQ(engine.stats().pages_live, 0);

  engine.submit(job.prompt, job.params);
  EXPECT_TRUE(refuses<std::runtime_error>([&] { drain(engine); }, {"from the hook"}));
  engine.remove_hook(hook);
  EXPECT_TRUE(same(drain(engine).at(1), cold(job)));
}

TEST_P(Hooked, SlotsThatHeldNanLeaveNoTraceInARestoredContext) {
  const Job job = job_of(700);
  const char* pattern = GetParam().family == Family::qwen3 ? "attn_out" : "topk";
  const auto with_decode_rows = [&](Engine& engine, Transcript& recording) {
    std::optional<HookId> hook;
    return engine.generate(job.prompt, job.params, [&](const Update& update) {
      if (update.token && !hook) hook = engine.add_hook(pattern, recording.hook(update.request));
      return true;
    });
  };
  Transcript resident_rows;
  Engine resident(checkpoint.path(), in_memory());
  const Completion expected = with_decode_rows(resident, resident_rows);

  Engine engine = open({.kv_memory = memory_for(256)});
  answer(engine, job);
  const HookId poison = engine.add_hook("x_normed", fill_from(0, std::numeric_limits<float>::quiet_NaN()));
  EXPECT_THROW(engine.logits(tiny_tokens(900, 1), 1), std::invalid_argument);
  engine.remove_hook(poison);
  Transcript restored_rows;
  const Completion restored = with_decode_rows(engine, restored_rows);
  EXPECT_EQ(restored.cached_tokens, 640);
  EXPECT_TRUE(same(restored, expected));
  EXPECT_TRUE(!restored_rows.rows.empty() && restored_rows.rows == resident_rows.rows);
}

TEST_P(Hooked, AttentionMassAddsUpWhereverTheKeysAre) {
  const Tokens tokens = tiny_tokens(1300);
  Engine resident(checkpoint.path(), in_memory());
  const std::vector<float> fine = resident.attention_mass(tokens, std::array{0, 1, 500, 1100, 1299}, 2);
  Engine tiered = open({.kv_memory = min_memory()});
  tiered.submit(tiny_tokens(20, 1), sampled(0, 200));
  const std::vector<float> coarse = tiered.attention_mass(tokens, std::array{0, 500}, 2);
  ASSERT_EQ(std::ssize(coarse), 2 * resident.info().layers * 2);
  for (size_t row = 0; row < coarse.size() / 2; ++row) {
    const float* masses = &fine[5 * row];
    EXPECT_NEAR(std::accumulate(masses, masses + 5, 0.0), 1, 1e-5);
    EXPECT_NEAR(masses[0] + masses[1], coarse[2 * row], 1e-4);
    if (row < coarse.size() / 4) {
      EXPECT_EQ(masses[4], 0) << "the last token lies ahead";
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Tiers, Hooked, testing::Values(kDense, kSparse, kCompressed),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace farspan
