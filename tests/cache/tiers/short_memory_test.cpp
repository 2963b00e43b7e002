// With kv_memory unset, the cache stops growing when others have taken the machine's memory.

#include "cache/tiers/tiered.h"
#include "core/error.h"
#include "engine/service.h"
#include "platform/host_limits.h"

namespace farspan {
namespace {

using testing::HasSubstr;

// The process is in a cgroup. Of 440 MiB, the cache may take about 37, and takes 0.6 between readings.
class ShortMemory : public Tiered {
 protected:
  ShortMemory() {
    root.write("proc/self/cgroup", "0::/\n");
    root.write("proc/self/mountinfo", "30 22 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n");
    root.write("sys/fs/cgroup/memory.max", std::to_string(kLimit * kMebibyte));
    leave_on_machine(kLimit);
    leave_in_cgroup(kLimit);
  }

  void leave_on_machine(int64_t mebibytes) const {
    root.write("proc/meminfo", text("MemAvailable: {} kB\n", mebibytes * 1024));
  }
  void leave_in_cgroup(int64_t mebibytes) const {
    root.write("sys/fs/cgroup/memory.current", std::to_string((kLimit - mebibytes) * kMebibyte));
  }
  std::unique_ptr<Service> start(const EngineOptions& options) const {
    return service_of(std::make_shared<Runner>(checkpoint.path(), options, ModelSlice{},
                                               ProcessGroup::alone(), root.path()));
  }
  // Returns each request's tokens. The error of one that fails is in `errors`.
  std::vector<Tokens> run(Service& service, const std::vector<Job>& jobs) {
    std::map<RequestId, Tokens> tokens;
    for (const Job& job : jobs) tokens[service.submit(job.prompt, job.params)];
    for (int steps = 0; !service.idle(); ++steps) {
      if (steps == 10'000) throw std::logic_error("the engine hangs");
      for (const Update& update : service.step({})) {
        if (update.token) tokens[update.request].push_back(*update.token);
        if (!update.error.empty()) errors.push_back(update.error);
      }
      peak = std::max(peak, service.stats().kv_bytes_memory);
    }
    std::vector<Tokens> answers;
    for (auto& [id, own] : tokens) answers.push_back(std::move(own));
    return answers;
  }
  std::vector<Tokens> alone(const std::vector<Job>& jobs) const {
    std::vector<Tokens> answers;
    for (const Job& job : jobs) answers.push_back(cold(job).tokens);
    return answers;
  }

  static constexpr int64_t kLimit = 440;
  const std::vector<Job> crowd{job_of(1000, 1, 40), job_of(900, 2, 4), job_of(1100, 3, 4), job_of(700, 4, 4)};
  ScratchFolder root;
  std::vector<std::string> errors;
  int64_t peak = 0;
};

TEST_P(ShortMemory, RequestsShareThePagesThatWereWrittenAndOneThatCannotFitFails) {
  const std::unique_ptr<Service> service = start(in_memory());
  run(*service, {job_of(1200)});
  const int64_t taken = peak;
  leave_on_machine(1);
  EXPECT_EQ(run(*service, crowd), alone(crowd));
  EXPECT_GT(service->stats().preemptions, 0);
  EXPECT_THAT(errors, testing::IsEmpty());

  const std::vector<Tokens> answers = run(*service, {job_of(4000), job_of(100, 5)});
  EXPECT_THAT(errors,
              testing::ElementsAre(HasSubstr("the machine is short of memory, with 1 MiB available")));
  EXPECT_EQ(answers[1], cold(job_of(100, 5)).tokens);
  EXPECT_LT(service->stats().kv_bytes_memory, taken + kMebibyte);

  leave_on_machine(kLimit);
  EXPECT_EQ(run(*service, {job_of(4000)})[0].size(), 4);
}

TEST_P(ShortMemory, InACgroupIdlePagesMakeWay) {
  const std::unique_ptr<Service> service = start(in_memory({.kvcache_block_size = 256}));
  leave_in_cgroup(1);
  for (uint32_t seed = 0; seed < 8; ++seed) run(*service, {job_of(400, seed)});
  EXPECT_THAT(errors, testing::IsEmpty());
  EXPECT_LT(service->stats().kv_bytes_memory, kMebibyte);
  EXPECT_EQ(service->stats().steps, 8 * 4);
}

TEST_P(ShortMemory, WithADiskRequestsGoOnThere) {
  const std::unique_ptr<Service> service = start(on_disk({.max_num_batched_tokens = 256}));
  leave_on_machine(1);
  EXPECT_EQ(run(*service, crowd), alone(crowd));
  EXPECT_THAT(errors, testing::IsEmpty());
  EXPECT_GT(service->stats().disk_bytes_read, 0);
  const int64_t taken = peak;
  run(*service, {job_of(3000, 5)});
  EXPECT_LT(peak - taken, 1000 * bytes_per_token());
}

TEST_P(ShortMemory, AGivenBudgetIsTheUsersOwn) {
  const std::unique_ptr<Service> service = start(in_memory({.kv_memory = 64 * kMebibyte}));
  leave_on_machine(1);
  run(*service, crowd);
  EXPECT_THAT(errors, testing::IsEmpty());
  EXPECT_EQ(service->stats().preemptions, 0);
}

INSTANTIATE_TEST_SUITE_P(Tiers, ShortMemory,
                         testing::Values(TieredModel{"Qwen3Float32", Family::qwen3, "float32"}),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace farspan
