// A live context larger than memory.

#include <chrono>
#include <random>
#include <thread>

#include "cache/tiers/tiered.h"
#include "core/error.h"
#include "support/disk_faults.h"

namespace farspan {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

// Four segments, and far more than any window or top-k.
constexpr int64_t kContext = 3 * 1024 + 300;

using OffloadOfEach = Tiered;

TEST_P(OffloadOfEach, GivesTheResidentBitsInAnyBudget) {
  const Tokens tokens = tiny_tokens(kContext);
  const std::vector<float> resident = Engine(checkpoint.path(), in_memory()).logits(tokens);
  const Job job = job_of(kContext - 60, 0, 40);  // decodes into a new page
  const Completion expected = cold(job);
  for (const int64_t budget : {min_memory(), memory_for(1500)}) {
    SCOPED_TRACE(budget);
    fs::remove_all(folder());
    Engine engine = open({.threads = 2, .kvcache_block_size = 1024, .kv_memory = budget});
    const auto within_budget = [&](const Update&) { return engine.stats().kv_bytes_memory <= budget; };
    EXPECT_TRUE(engine.logits(tokens) == resident);
    EXPECT_TRUE(same(engine.generate(job.prompt, job.params, within_budget), expected));
    EXPECT_GT(engine.stats().disk_bytes_read, 0);
    EXPECT_THAT(engine.take_warnings(), testing::IsEmpty());
  }
}

INSTANTIATE_TEST_SUITE_P(Tiers, OffloadOfEach,
                         testing::Values(kDense, kSparse, kCompressed, kHybrid,
                                         TieredModel{"Qwen3Fp8", Family::qwen3, "auto", "fp8"}, kReadDirectly,
                                         TieredModel{"V3", Family::deepseek_v3},
                                         TieredModel{"V32Fp8", Family::deepseek_v32, "auto", "fp8"},
                                         TieredModel{"V4", Family::deepseek_v4}),
                         testing::PrintToStringParamName());

using Offload = Tiered;

// Requests take each other's slots, so a row that is not restored would be another's.
TEST_P(Offload, ServesManyRequestsThroughRandomDelaysAndACancelInMidRead) {
  std::vector<Job> jobs;
  std::vector<Completion> expected;
  for (uint32_t i = 0; i < 8; ++i) {
    jobs.push_back(job_of(i < 2 ? 1300 : 70 * i, i % 3, 6));
    jobs.back().prompt.push_back(static_cast<Token>(i));
    expected.push_back(cold(jobs.back()));
  }
  const std::array budgets{min_memory(), memory_for(1024), 3 * memory_for(1024)};
  int cancels = 0;
  for (int trial = 0; trial <= trials(GetParam().family == Family::qwen3 ? 100 : 2) && !HasFailure();
       ++trial) {
    SCOPED_TRACE(trial);
    std::mt19937 random(trial);
    if (trial % 4 == 0) fs::remove_all(folder());
    DiskFaults faults;
    faults.max_delay = 500;
    Engine engine = open(
        {.threads = 1 + trial % 2, .enable_prefix_caching = trial % 5 != 4, .kv_memory = budgets[trial % 3]});
    for (const Job& job : jobs) engine.submit(job.prompt, job.params);
    const RequestId doomed = engine.submit(jobs[0].prompt, sampled(0, 30));
    const auto reads_before = static_cast<int64_t>(random() % 50);
    bool cancelled = false;
    const auto cancel_in_mid_read = [&] {
      if (random() % 32 == 0) std::this_thread::sleep_for(std::chrono::microseconds(random() % 500));
      if (cancelled || faults.reads < reads_before || faults.reads_under_way == 0) return false;
      engine.cancel(doomed);
      return cancelled = true;  // and the step is abandoned
    };
    const std::map<RequestId, Completion> completions = drain(engine, cancel_in_mid_read);
    for (RequestId id = 0; id < std::ssize(jobs); ++id)
      EXPECT_TRUE(same(completions.at(id), expected[id])) << id;
    EXPECT_EQ(engine.stats().pages_live, 0);
    EXPECT_THAT(entries(".spill"), testing::IsEmpty());
    cancels += cancelled ? 1 : 0;
  }
  if (GetParam().family == Family::qwen3) {
    EXPECT_GT(cancels, 0);
  }
}

TEST_P(Offload, NamesTheLeastBudgetThatWorks) {
  const int64_t minimum = min_memory();
  EXPECT_THAT([&] { open({.kv_memory = minimum - 1}); },
              ThrowsMessage<std::invalid_argument>(HasSubstr(text("at least {} bytes", minimum))));
  EXPECT_TRUE(same(after_restart(job_of(700), {.kv_memory = minimum}), cold(job_of(700))));
}

TEST_P(Offload, RefusesAtOnceWhatFitsNowhereAndNamesACapThatWorks) {
  const Job job = job_of(kContext);
  int64_t cap = 0;
  try {
    open({.kv_memory = min_memory(), .kv_disk = 10'000}).submit(job.prompt, job.params);
  } catch (const std::invalid_argument& error) {
    const std::string message = error.what();
    const std::string advice = "set kv_disk to at least ";
    ASSERT_THAT(message, AllOf(HasSubstr(text("{} in the prompt", kContext)), HasSubstr(advice)));
    cap = std::stoll(message.substr(message.find(advice) + advice.size()));
  }
  ASSERT_GT(cap, 0);
  EXPECT_TRUE(same(after_restart(job, {.kv_memory = min_memory(), .kv_disk = cap}), cold_once(kContext)));
  EXPECT_LE(bytes_on_disk(), cap);
}

TEST_P(Offload, LeavesNoPromptOnTheDiskWithoutPrefixCaching) {
  const Job job = job_of(kContext);
  Engine engine = open({.enable_prefix_caching = false, .kv_memory = min_memory()});
  EXPECT_TRUE(same(answer(engine, job), cold_once(kContext)));
  EXPECT_GT(engine.stats().disk_bytes_read, 0);
  EXPECT_THAT(entries(), testing::IsEmpty());
}

INSTANTIATE_TEST_SUITE_P(Tiers, Offload, testing::Values(kDense, kSparse, kCompressed, kHybrid),
                         testing::PrintToStringParamName());

class Traffic : public Tiered {
 protected:
  EngineOptions for_one_request(int64_t tokens_in_memory) const {
    return {.max_num_seqs = 1, .max_num_batched_tokens = 16, .kv_memory = memory_for(tokens_in_memory)};
  }
  // The bytes that each decode reads from the disk.
  static std::vector<int64_t> reads_of_decodes(Engine& engine, const Job& job) {
    std::vector<int64_t> reads;
    int64_t before = -1;
    engine.generate(job.prompt, job.params, [&](const Update& update) {
      const int64_t now = engine.stats().disk_bytes_read;
      if (before >= 0) reads.push_back(now - before);
      if (update.token) before = now;
      return true;
    });
    return reads;
  }
};

using DenseTraffic = Traffic;

// Least-recently-used would have dropped each page just before the scan came round to it again.
TEST_P(DenseTraffic, AScanLeavesTheResidentPagesInPlace) {
  Engine engine = open(for_one_request(2400));
  const std::vector<int64_t> reads = reads_of_decodes(engine, job_of(kContext, 0, 12));
  EXPECT_GT(reads[0], 0);
  EXPECT_LT(reads[0], (kContext - 1024) * bytes_per_token());
  EXPECT_THAT(reads, testing::Each(reads[0]));
}

TEST_P(DenseTraffic, TransfersAreLargeThoughPagesAreSmall) {
  const DiskFaults faults;
  Engine engine = open({.kvcache_block_size = 16, .kv_memory = min_memory()});
  answer(engine, job_of(kContext));
  const int64_t reads = faults.reads;
  const int64_t bytes = engine.stats().disk_bytes_read;
  answer(engine, job_of(kContext, 0, 20));
  const int64_t of_one_layer = bytes_per_token() / TinyModel{}.layers;
  EXPECT_GT((engine.stats().disk_bytes_read - bytes) / (faults.reads - reads), 100 * of_one_layer);
}

INSTANTIATE_TEST_SUITE_P(Tiers, DenseTraffic, testing::Values(kDense), testing::PrintToStringParamName());

using SparseTraffic = Traffic;

TEST_P(SparseTraffic, OnlyChosenRowsAreFetchedAndHotOnesAreKept) {
  const Job job = job_of(3 * 1024 + 1, 0, 3);
  after_restart(job);
  Engine engine = open(for_one_request(kContext * 3 / 4));
  const std::vector<int64_t> reads = reads_of_decodes(engine, job);
  EXPECT_THAT(reads, testing::Each(testing::Le(24 * bytes_per_token())));
  EXPECT_THAT(reads, testing::Contains(testing::Gt(0)));
  EXPECT_THAT(reads_of_decodes(engine, job), testing::Each(0));
}

INSTANTIATE_TEST_SUITE_P(Tiers, SparseTraffic, testing::Values(kSparse), testing::PrintToStringParamName());

}  // namespace
}  // namespace farspan
