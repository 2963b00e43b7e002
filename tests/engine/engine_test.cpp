#include "farspan/engine.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <semaphore>
#include <thread>

#include "engine/engine_access.h"
#include "engine/harness.h"

namespace farspan {
namespace {

constexpr int64_t kPage = 16;

Tokens joined(Tokens prefix, const Tokens& suffix) {
  prefix.insert(prefix.end(), suffix.begin(), suffix.end());
  return prefix;
}

class EngineTest : public testing::Test {
 protected:
  Engine open(const EngineOptions& options = {}) const { return Engine(checkpoint.path(), options); }
  Engine open_with_pages(int64_t pages, EngineOptions options = {}) const {
    options.kvcache_block_size = kPage;
    options.kv_memory = pages * kPage * reference.info().kv_bytes_per_token;
    return open(options);
  }
  Completion cold(const Job& job) { return reference.generate(job.prompt, job.params); }
  Completion expect_cold(Engine& engine, const Job& job) {
    Completion completion = engine.generate(job.prompt, job.params);
    EXPECT_TRUE(same(completion, cold(job)));
    return completion;
  }
  void expect_all_cold(Engine& engine, const std::vector<Job>& jobs, const Interrupt& interrupt = {}) {
    const std::vector<Completion> completions = run_together(engine, jobs, interrupt);
    for (size_t i = 0; i < jobs.size(); ++i) EXPECT_TRUE(same(completions[i], cold(jobs[i]))) << i;
    EXPECT_EQ(engine.stats().pages_live, 0);
  }

  const TinyCheckpoint checkpoint;
  Engine reference = open({.threads = 1, .enable_prefix_caching = false});
  const Job job{tiny_tokens(100), sampled(1, 8)};
};

using Generation = EngineTest;

TEST_F(Generation, GreedyTokensAndLogprobsFollowTheRawLogits) {
  const Tokens prompt = tiny_tokens(20);
  const Completion out =
      cold({prompt, {.temperature = 0, .max_tokens = 5, .logprobs = 0, .prompt_logprobs = 0}});
  EXPECT_EQ(out.finish_reason, FinishReason::length);
  ASSERT_EQ(out.logprobs.size(), 5);
  ASSERT_EQ(out.prompt_logprobs.size(), 19);

  const Tokens all = joined(prompt, out.tokens);
  const std::vector<float> logits = reference.logits(all);
  for (size_t i = 0; i + 1 < all.size(); ++i) {
    const auto row = std::span(logits).subspan(i * kTinyVocabulary, kTinyVocabulary);
    double total = 0;
    for (const double logit : row) total += std::exp(logit);
    const auto [token, logprob] = (i < 19 ? out.prompt_logprobs[i] : out.logprobs[i - 19]).at(0);
    EXPECT_EQ(token, all[i + 1]);
    EXPECT_NEAR(logprob, row[token] - std::log(total), 1e-5);
    EXPECT_TRUE(i < 19 || row[token] == std::ranges::max(row));
  }
}

TEST_F(Generation, ASeedGivesTheSameTokensAmong47OthersInAnyOrder) {
  std::vector<Job> jobs;
  for (uint32_t i = 0; i < 48; ++i) jobs.push_back({tiny_tokens(1 + i % 20, i), sampled(42 + i, 6)});
  jobs[1].params.temperature = 0;
  Engine engine = open({.max_num_seqs = 32});
  expect_all_cold(engine, jobs);
  std::ranges::reverse(jobs);
  expect_all_cold(engine, jobs);
}

TEST_F(Generation, OtherSeedsAndNoSeedGiveOtherTokens) {
  EXPECT_NE(cold({{1}, sampled(1, 30)}).tokens, cold({{1}, sampled(2, 30)}).tokens);
  EXPECT_NE(cold({{1}, {}}).tokens, cold({{1}, {}}).tokens);
}

TEST_F(Generation, StopsAtAnyEndOfTextOrStopToken) {
  const Tokens free = cold(job).tokens;
  ASSERT_EQ(std::ranges::find(free, free[2]) - free.begin(), 2);
  ASSERT_EQ(std::ranges::find(free, free[7]) - free.begin(), 7);
  checkpoint.write("generation_config.json",
                   "{\"eos_token_id\": [" + std::to_string(free[7]) + ", " + std::to_string(free[2]) + "]}");
  Engine engine = open();
  SamplingParams params = job.params;
  const auto expect_end = [&](int64_t length, FinishReason reason) {
    const Completion out = engine.generate(job.prompt, params);
    EXPECT_EQ(out.tokens, Tokens(free.begin(), free.begin() + length));
    EXPECT_EQ(out.finish_reason, reason);
  };
  expect_end(3, FinishReason::stop);
  params.ignore_eos = true;
  expect_end(8, FinishReason::length);
  params.stop_token_ids = {free[7]};
  expect_end(8, FinishReason::stop);
}

TEST_F(Generation, EndsWhereTheContextOrTheCacheDoes) {
  const SamplingParams endless{.max_tokens = std::nullopt};
  for (const SamplingParams& params : {endless, {.max_tokens = INT64_MAX}}) {
    const Completion out = open({.max_model_len = 64}).generate(tiny_tokens(60), params);
    EXPECT_EQ(out.tokens.size(), 4);
    EXPECT_EQ(out.finish_reason, FinishReason::length);
  }
  EXPECT_EQ(open_with_pages(4).generate(tiny_tokens(60), endless).tokens.size(), 4);
}

TEST_F(Generation, ReportsProgressAndCounts) {
  Engine engine = open({.max_num_batched_tokens = 40, .kvcache_block_size = kPage});
  std::vector<int64_t> progress;
  const auto note = [&](const Update& update) {
    progress.push_back(update.prompt_tokens_done);
    return true;
  };
  for (int i = 0; i < 2; ++i) engine.generate(job.prompt, sampled(1, 2), note);
  EXPECT_EQ(progress, (std::vector<int64_t>{40, 80, 100, 100, 100, 100}));
  const Stats stats = engine.stats();
  EXPECT_EQ(stats.steps, 6);
  EXPECT_EQ(stats.prompt_tokens, 200);
  EXPECT_EQ(stats.cached_tokens, 96);
  EXPECT_EQ(stats.generated_tokens, 4);
  EXPECT_EQ(stats.kv_bytes_memory, 96 * engine.info().kv_bytes_per_token);
}

using PrefixCache = EngineTest;

TEST_F(PrefixCache, AnEvictedPromptEqualsCold) {
  Engine engine = open_with_pages(4);
  const Job first{tiny_tokens(56), sampled(1, 8)};
  expect_cold(engine, first);
  expect_cold(engine, {tiny_tokens(56, 1), sampled(1, 8)});
  EXPECT_EQ(expect_cold(engine, first).cached_tokens, 0);
  EXPECT_EQ(expect_cold(engine, first).cached_tokens, 48);
}

TEST_F(PrefixCache, TheSamePageAfterAnotherIsNoHit) {
  Engine engine = open_with_pages(16);
  const Tokens suffix = tiny_tokens(kPage + 1, 3);
  expect_cold(engine, {joined(tiny_tokens(kPage, 1), suffix), sampled(1, 1)});
  EXPECT_EQ(expect_cold(engine, {joined(tiny_tokens(kPage, 2), suffix), sampled(1, 1)}).cached_tokens, 0);
}

TEST_F(PrefixCache, AHeadOfAnEarlierPromptEqualsCold) {
  for (const int64_t page : {128, 512}) {
    Engine engine = open({.kvcache_block_size = page});
    engine.generate(tiny_tokens(700), sampled(1, 1));
    engine.generate(tiny_tokens(300, 1), sampled(1, 1));
    for (const uint32_t shared : {127, 128, 129, 256, 259, 512}) {
      const Job branch{joined(tiny_tokens(shared), tiny_tokens(9, shared)), sampled(1, 2)};
      EXPECT_EQ(expect_cold(engine, branch).cached_tokens, shared / 128 * 128);
    }
  }
}

TEST_F(PrefixCache, EachTurnOfAConversationReusesTheLast) {
  for (const int64_t page : {16, 4096}) {
    Engine engine = open({.kvcache_block_size = page});
    Tokens history = tiny_tokens(2048);
    engine.generate(history, sampled(0, 1));
    for (uint32_t turn = 0; turn <= 10; ++turn) {
      const int64_t shared = std::ssize(history);
      history = joined(history, tiny_tokens(turn * 9, turn));
      const Completion out = engine.generate(history, sampled(turn, 20));
      EXPECT_GE(out.cached_tokens, shared - std::min<int64_t>(page, 128)) << page << ", turn " << turn;
      history = joined(history, out.tokens);
    }
  }
}

TEST_F(PrefixCache, PromptLogprobsAreCompleteEachTime) {
  Engine engine = open_with_pages(8, {.max_num_batched_tokens = 10});
  const Job scored{tiny_tokens(2 * kPage + 1), {.seed = 1, .max_tokens = 1, .prompt_logprobs = 3}};
  for (int i = 0; i < 2; ++i) EXPECT_EQ(expect_cold(engine, scored).prompt_logprobs.size(), 2 * kPage);
}

using Scheduling = EngineTest;

TEST_F(Scheduling, PreemptedRequestsEqualTheirSoloRuns) {
  std::vector<Job> jobs;
  for (uint32_t i = 0; i < 4; ++i) jobs.push_back({tiny_tokens(kPage, i), sampled(42 + i, 2 * kPage)});
  jobs[2].params.temperature = 0;
  jobs[3].params.prompt_logprobs = 2;
  jobs[3].params.frequency_penalty = 1;
  Engine engine = open_with_pages(6);
  expect_all_cold(engine, jobs);
  EXPECT_GT(engine.stats().preemptions, 0);
}

TEST_F(Scheduling, ARequestNearTheCapacityIsServedOrRefused) {
  Engine engine = open_with_pages(4);
  const int64_t capacity = engine.info().kv_capacity_tokens;
  ASSERT_EQ(capacity, 4 * kPage);
  const Job small{tiny_tokens(3, 1), sampled(1, 2)};
  for (int64_t length = capacity - kPage - 1; length <= capacity + 1; ++length) {
    const Job large{tiny_tokens(length), sampled(1, 2)};
    if (length + 2 <= capacity) {
      expect_all_cold(engine, {large, small});
    } else {
      EXPECT_TRUE(refuses([&] { engine.submit(large.prompt, large.params); },
                          {std::to_string(length + 2), "holds 64", "kv_memory"}));
      expect_all_cold(engine, {small});
    }
  }
}

TEST_F(Scheduling, TwoRequestsThatEachNeedMostOfTheCacheBothFinish) {
  Engine engine = open_with_pages(10);
  expect_all_cold(engine, {job, {tiny_tokens(100, 1), sampled(1, 8)}});
}

TEST_F(Scheduling, AShortRequestEndsDuringALongPrefill) {
  Engine engine = open({.max_num_batched_tokens = 64});
  engine.submit(tiny_tokens(2000, 1));
  engine.step();
  expect_cold(engine, job);
  const std::vector<Update> of_the_long = engine.step();
  ASSERT_FALSE(of_the_long.empty());
  EXPECT_LT(of_the_long.back().prompt_tokens_done, 1000);
}

// A sanitizer keeps freed memory, and makes these lengths slow.
#ifndef __SANITIZE_ADDRESS__
int64_t resident_bytes() {
  int64_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * sysconf(_SC_PAGESIZE);
}

TEST(Memory, StaysWithinTheBudgetUpToTheAdvertisedLength) {
  constexpr int64_t kBudget = 2'400'000;
  constexpr int64_t kForSteps = 12 << 20;
  const TinyCheckpoint checkpoint(
      {.layers = 1, .hidden = 16, .heads = 1, .kv_heads = 1, .intermediate = 16, .max_positions = 65536});
  // With more threads, the kernels would add buffers that dwarf so small a cache.
  Engine engine(checkpoint.path(), {.threads = 1, .kv_memory = kBudget});
  const int64_t before = resident_bytes();
  for (const int64_t length : {int64_t{4096}, int64_t{32768}, engine.info().kv_capacity_tokens - 1}) {
    const auto check = [&](const Update&) {
      EXPECT_LE(engine.stats().kv_bytes_memory, kBudget);
      EXPECT_LE(resident_bytes() - before, kBudget + kForSteps);
      return true;
    };
    EXPECT_EQ(engine.generate(tiny_tokens(length), sampled(1, 1), check).tokens.size(), 1);
  }
}
#endif

using Cancellation = EngineTest;

TEST_F(Cancellation, FreesThePagesWhileQueuedInPrefillAndInDecode) {
  for (const int steps : {0, 1, 5}) {
    Engine engine = open_with_pages(8, {.max_num_batched_tokens = 40});
    const RequestId id = engine.submit(job.prompt, job.params);
    for (int i = 0; i < steps; ++i) engine.step();
    engine.cancel(id);
    EXPECT_TRUE(engine.idle());
    EXPECT_EQ(engine.stats().pages_live, 0);
    EXPECT_TRUE(engine.step().empty());
    engine.cancel(id);
    engine.cancel(-1);
    expect_cold(engine, job);
  }
}

TEST_F(Cancellation, EndsAStepAtTheNextLayerIfNobodyWantsIt) {
  Engine engine = open_with_pages(8);
  const RequestId id = engine.submit(job.prompt, job.params);
  int layers = 0;
  const auto cancel_in_second_layer = [&] {
    if (++layers == 2) engine.cancel(id);
    return false;
  };
  EXPECT_TRUE(engine.step(cancel_in_second_layer).empty());
  EXPECT_EQ(engine.stats().steps, 0);
  EXPECT_EQ(expect_cold(engine, job).cached_tokens, 0);
}

TEST_F(Cancellation, InMidStepLeavesTheOthersAlone) {
  Engine engine = open_with_pages(16);
  const RequestId doomed = engine.submit(tiny_tokens(50, 1));
  const RequestId kept = engine.submit(job.prompt, job.params);
  const auto completions = drain(engine, [&] {
    engine.cancel(doomed);
    return false;
  });
  EXPECT_FALSE(completions.contains(doomed));
  EXPECT_TRUE(same(completions.at(kept), cold(job)));
}

TEST_F(Cancellation, AStreamEndsWhenItsReaderDeclinesOrThrows) {
  Engine engine = open();
  const Completion cut = engine.generate(job.prompt, job.params, [](const Update&) { return false; });
  EXPECT_EQ(cut.tokens.size(), 1);
  EXPECT_EQ(cut.finish_reason, FinishReason::cancelled);
  const auto fail = [](const Update&) -> bool { throw std::range_error("from the reader"); };
  EXPECT_THROW(engine.generate(job.prompt, job.params, fail), std::range_error);
  EXPECT_TRUE(engine.logits(job.prompt, {}, [] { return true; }).empty());
  EXPECT_TRUE(engine.idle());
  EXPECT_EQ(engine.stats().pages_live, 0);
}

TEST_F(Cancellation, InterruptedStepsLoseAndRepeatNothing) {
  Job scored{tiny_tokens(150, 1), sampled(2, 30)};
  scored.params.prompt_logprobs = 1;
  Engine engine = open_with_pages(18, {.max_num_batched_tokens = 200});
  // With two layers, the third call of a step comes after the first rows of logits were read.
  int calls = 0;
  expect_all_cold(engine, {scored, {job.prompt, sampled(1, 30)}},
                  [&] { return ++calls == 3 || calls % 7 == 0; });
  EXPECT_GT(engine.stats().preemptions, 0);
}

TEST_F(Cancellation, AnInterruptThatThrowsOrStepsLeavesTheEngineWorking) {
  Engine engine = open();
  const RequestId id = engine.submit(job.prompt, job.params);
  EXPECT_THROW(engine.step([]() -> bool { throw std::range_error("from the interrupt"); }), std::range_error);
  EXPECT_TRUE(
      refuses([&] { engine.step([&] { return engine.logits(job.prompt).empty(); }); }, {"interrupt"}));
  EXPECT_TRUE(same(drain(engine).at(id), cold(job)));
}

using Mailboxes = EngineTest;

TEST_F(Mailboxes, KeepEachCallersUpdatesApart) {
  Engine engine = open();
  Service& service = EngineAccess::service_of(engine);
  const MailboxId first = new_mailbox();
  const MailboxId second = new_mailbox();
  const MailboxId dropped = new_mailbox();
  service.submit(job.prompt, job.params, first);
  service.submit(job.prompt, job.params, second);
  service.submit(job.prompt, sampled(1, 100), dropped);
  const auto tokens_in = [&](MailboxId mailbox) {
    Tokens tokens;
    for (std::vector<Update> updates; !(updates = service.collect(mailbox, Until::update, {})).empty();) {
      for (const Update& update : updates) {
        if (update.token) tokens.push_back(*update.token);
      }
    }
    return tokens;
  };
  EXPECT_EQ(tokens_in(first), cold(job).tokens);
  EXPECT_EQ(tokens_in(second), cold(job).tokens);

  // A caller whose requests have ended runs no step for the others.
  const int64_t steps = engine.stats().steps;
  EXPECT_TRUE(tokens_in(first).empty());
  EXPECT_EQ(engine.stats().steps, steps);

  service.cancel_all(dropped);
  EXPECT_TRUE(tokens_in(dropped).empty());
  EXPECT_TRUE(engine.idle());
  EXPECT_EQ(engine.stats().pages_live, 0);
}

using Threads = EngineTest;

TEST_F(Threads, ShareAnEngineAndEachGetsItsOwnResult) {
  std::vector<Job> jobs;
  for (uint32_t i = 0; i < 24; ++i) jobs.push_back({tiny_tokens(20 + 2 * i, i % 3), sampled(i, 20)});
  std::vector<Completion> completions(jobs.size());
  Engine engine = open_with_pages(10, {.threads = 2});
  {
    std::vector<std::jthread> callers;
    for (size_t first = 0; first < 4; ++first) {
      callers.emplace_back([&, first] {
        for (size_t i = first; i < jobs.size(); i += 4) {
          const RequestId passing = engine.submit(jobs[i].prompt);
          completions[i] = engine.generate(jobs[i].prompt, jobs[i].params);
          engine.cancel(passing);
          EXPECT_LE(engine.stats().pages_live, 10);
        }
      });
    }
  }
  for (size_t i = 0; i < jobs.size(); ++i) EXPECT_TRUE(same(completions[i], cold(jobs[i]))) << i;
  EXPECT_TRUE(engine.idle());
  EXPECT_EQ(engine.stats().pages_live, 0);
}

TEST_F(Threads, NoCallWaitsForAnotherThreadsStep) {
  Engine engine = open();
  const RequestId id = engine.submit(job.prompt, job.params);
  std::binary_semaphore inside(0);
  std::binary_semaphore go_on(0);
  std::thread stepper([&] {
    engine.step([&] {
      inside.release();
      go_on.acquire();
      return true;
    });
  });
  inside.acquire();
  const RequestId other = engine.submit(job.prompt);
  EXPECT_EQ(engine.stats().waiting, 1);
  engine.cancel(other);
  EXPECT_TRUE(engine.step([] { return true; }).empty());
  go_on.release();
  stepper.join();
  EXPECT_TRUE(same(drain(engine).at(id), cold(job)));
}

using BadInput = EngineTest;

TEST_F(BadInput, IsRefusedByNameAndTheEngineGoesOn) {
  Engine engine = open({.max_model_len = 200});
  const RequestId id = engine.submit(job.prompt, job.params);
  const std::vector<std::pair<Job, std::vector<std::string>>> cases{
      {{{}, {}}, {"empty"}},
      {{{1, 101}, {}}, {"prompt", "0 to 100", "got 101 at index 1"}},
      {{{-1}, {}}, {"got -1"}},
      {{tiny_tokens(200), {}}, {"200 tokens", "room to generate"}},
      {{tiny_tokens(201), {}}, {"201 tokens", "max_model_len is 200", "4096"}},
      {{{1}, {.temperature = -1}}, {"temperature", "-1"}},
      {{{1}, {.temperature = NAN}}, {"temperature", "nan"}},
      {{{1}, {.top_p = 0}}, {"top_p"}},
      {{{1}, {.top_k = -2}}, {"top_k", "-2"}},
      {{{1}, {.min_p = 1.5}}, {"min_p", "1.5"}},
      {{{1}, {.max_tokens = 0}}, {"max_tokens"}},
      {{{1}, {.stop_token_ids = {101}}}, {"stop_token_ids", "101"}},
      {{{1}, {.logprobs = -1}}, {"logprobs"}},
      {{{1}, {.prompt_logprobs = 102}}, {"prompt_logprobs", "101", "102"}},
      {{{1}, {.presence_penalty = NAN}}, {"presence_penalty"}},
      {{{1}, {.frequency_penalty = 3}}, {"frequency_penalty"}},
      {{{1}, {.repetition_penalty = 0}}, {"repetition_penalty"}}};
  for (const auto& bad : cases) {
    EXPECT_TRUE(refuses([&] { engine.submit(bad.first.prompt, bad.first.params); }, bad.second));
  }
  EXPECT_TRUE(refuses([&] { engine.logits({}); }, {"empty"}));
  EXPECT_TRUE(refuses([&] { engine.logits(tiny_tokens(201)); }, {"201", "200"}));
  EXPECT_TRUE(refuses([&] { engine.logits(job.prompt, 0); }, {"last", "got 0"}));
  EXPECT_TRUE(refuses([&] { engine.logits(job.prompt, 101); }, {"last", "100", "101"}));
  EXPECT_TRUE(same(drain(engine).at(id), cold(job)));
}

TEST_F(BadInput, OptionsAreRefusedByName) {
  const std::vector<std::pair<EngineOptions, std::vector<std::string>>> cases{
      {{.dtype = "half"}, {"dtype", "half"}},
      {{.device = "tpu"}, {"device", "tpu"}},
      {{.threads = 0}, {"threads"}},
      {{.max_model_len = 4097}, {"4097", "4096", "yarn"}},
      {{.max_num_seqs = 0}, {"max_num_seqs"}},
      {{.max_num_batched_tokens = -1}, {"max_num_batched_tokens"}},
      {{.kvcache_block_size = 48}, {"kvcache_block_size", "48"}},
      {{.kvcache_block_size = 8192}, {"kvcache_block_size"}},
      {{.kv_cache_dtype = "int3"}, {"kv_cache_dtype", "int3"}},
      {{.kv_memory = 100}, {"kv_memory", "one page"}}};
  for (const auto& bad : cases) EXPECT_TRUE(refuses([&] { open(bad.first); }, bad.second));
}

// Windows grow with the budget, so what they took of the refused one does not tell.
TEST_F(BadInput, TheKvMemoryThatARefusalShowsSuffices) {
  for (const Family family : {Family::deepseek_v32, Family::deepseek_v4}) {
    const TinyCheckpoint model(family);
    for (const int64_t page : {16, 4096}) {
      const auto open_with = [&](int64_t kv_memory) {
        return Engine(model.path(),
                      {.dtype = "float32", .threads = 1, .kvcache_block_size = page, .kv_memory = kv_memory});
      };
      // The bytes that a refusal asks for, or 0.
      const auto asked_for = [&](int64_t kv_memory, int64_t length) -> int64_t {
        try {
          open_with(kv_memory).submit(tiny_tokens(length), sampled(1, 1));
          return 0;
        } catch (const std::invalid_argument& error) {
          const std::string message = error.what();
          return std::stoll(message.substr(message.find("at least ") + 9));
        }
      };
      const int64_t minimum = asked_for(1, 1);
      ASSERT_GT(minimum, 1);
      for (const int64_t kv_memory : {minimum, minimum + minimum / 8, minimum + minimum / 2, 2 * minimum}) {
        EXPECT_EQ(asked_for(kv_memory, 1), 0) << kv_memory;
        for (const int64_t length : {700, 9'000, 60'000}) {
          const int64_t more = asked_for(kv_memory, length);
          EXPECT_TRUE(more == 0 || asked_for(more, length) == 0) << kv_memory << ", " << length;
        }
      }
      EXPECT_GT(asked_for(minimum, 60'000), minimum);

      const int64_t tight = std::max(minimum, asked_for(minimum, 309));
      Engine engine = open_with(tight);
      const Job one{tiny_tokens(300), sampled(1, 10)};
      const Completion roomy = open_with(100 * tight).generate(one.prompt, one.params);
      for (const Completion& each : run_together(engine, {one, one})) EXPECT_TRUE(same(each, roomy));
      EXPECT_LE(engine.stats().kv_bytes_memory, tight);
    }
  }
}

TEST_F(BadInput, ThePromptFitsWithTheYarnOptionThatItsRefusalShows) {
  const TinyCheckpoint short_sighted({.max_positions = 64});
  const Tokens prompt = tiny_tokens(150);
  std::string message;
  try {
    Engine(short_sighted.path()).submit(prompt);
  } catch (const std::invalid_argument& error) {
    message = error.what();
  }
  const size_t option = message.find("hf_overrides={");
  ASSERT_NE(option, std::string::npos) << message;
  Engine extended(short_sighted.path(), {.hf_overrides = message.substr(message.find('{', option))});
  EXPECT_EQ(extended.generate(prompt, sampled(1, 2)).tokens.size(), 2);
}

}  // namespace
}  // namespace farspan
