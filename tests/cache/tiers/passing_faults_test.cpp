// What is no fault of a file costs no entry, and is not blamed on anything else.

#include <fcntl.h>
#include <sys/fsuid.h>
#include <sys/resource.h>
#include <unistd.h>

#include "cache/tiers/tiered.h"
#include "core/finally.h"
#include "platform/descriptors.h"
#include "platform/host_limits.h"
#include "support/disk_faults.h"

namespace farspan {
namespace {

using testing::HasSubstr;
using testing::IsEmpty;

// Takes every free descriptor, as a server's clients may.
class NoDescriptors {
 public:
  NoDescriptors() {
    getrlimit(RLIMIT_NOFILE, &limit_);
    const rlimit low{128, limit_.rlim_max};
    setrlimit(RLIMIT_NOFILE, &low);
    take_all();
  }
  ~NoDescriptors() {
    for (const int descriptor : taken_) close(descriptor);
    setrlimit(RLIMIT_NOFILE, &limit_);
  }
  NoDescriptors(const NoDescriptors&) = delete;
  NoDescriptors& operator=(const NoDescriptors&) = delete;

  void take_all() {
    for (int descriptor = 0; (descriptor = dup(STDERR_FILENO)) >= 0;) taken_.push_back(descriptor);
  }

 private:
  rlimit limit_{};
  std::vector<int> taken_;
};

class PassingFaults : public Tiered {
 protected:
  const Job job = job_of(1300, 0, 4);
  const EngineOptions tight{.kv_memory = memory_for(128)};
};

TEST_P(PassingFaults, WithNoDescriptorLeftRequestsGoOn) {
  const Completion expected = cold(job);
  Engine engine = open({.kv_memory = tight.kv_memory, .kv_disk = 2400 * bytes_per_token()});
  answer(engine, job_of(1300, 1));  // which the cap then evicts
  const int64_t available = available_memory();
  NoDescriptors clients;
  const auto connect = [&](const Update& update) {
    if (update.token) clients.take_all();
    return true;
  };
  EXPECT_TRUE(same(engine.generate(job.prompt, job.params, connect), expected));
  EXPECT_EQ(answer(engine, job).cached_tokens, 1280);
  EXPECT_GT(engine.stats().disk_bytes_read, 0);
  EXPECT_THAT(engine.take_warnings(), IsEmpty());
  EXPECT_GT(available_memory(), available / 2);
}

TEST_P(PassingFaults, AReadThatFailsForAnotherCauseDeletesNothing) {
  const Completion expected = after_restart(job);
  const std::vector<fs::path> stored = entries();
  for (const int cause : {ENOMEM, ESTALE, EINVAL}) {
    DiskFaults faults;
    Engine engine = open();
    faults.read_error = cause;
    EXPECT_TRUE(same(answer(engine, job), expected));
    EXPECT_EQ(engine.stats().disk_damaged_entries, 0);
    EXPECT_THAT(engine.take_warnings(), testing::ElementsAre(HasSubstr("cannot be read at present")));
    EXPECT_THAT(entries(), testing::IsSupersetOf(stored));
  }
  EXPECT_EQ(after_restart(job).cached_tokens, 1280);
}

TEST_P(PassingFaults, AnEntryThatCannotBeOpenedStaysAndTheCauseIsNamed) {
  const Completion expected = after_restart(job);
  const std::vector<fs::path> stored = entries();
  DiskFaults faults;
  Engine engine = open(tight);
  faults.open_error = ENFILE;
  EXPECT_THAT([&] { answer(engine, job); },
              testing::ThrowsMessage<FileError>(
                  testing::AllOf(HasSubstr("Too many open files"), testing::Not(HasSubstr("memory")))));
  EXPECT_EQ(engine.take_warnings().size(), 1);
  EXPECT_THAT(entries(), testing::IsSupersetOf(stored));
  faults.open_error = 0;
  EXPECT_TRUE(same(answer(engine, job), expected));
}

TEST_P(PassingFaults, TheTierHoldsFewDescriptors) {
  const auto count = [] { return std::distance(fs::directory_iterator("/proc/self/fd"), {}); };
  const int64_t before = count();
  {
    Engine engine = open(tight);
    answer(engine, job);
    // The reserve and its original, the lock twice, and the weights.
    EXPECT_EQ(count() - before, DescriptorReserve::kSize + 4);
  }
  EXPECT_EQ(count(), before);
}

INSTANTIATE_TEST_SUITE_P(Tiers, PassingFaults, testing::Values(kDense, kSparse),
                         testing::PrintToStringParamName());

using Mounts = Tiered;

TEST_P(Mounts, ThatRefuseDirectReadsAreReadThroughTheFileCache) {
  const Job job = job_of(1300);
  const Completion expected = after_restart(job);
  DiskFaults faults;
  faults.refuses_direct_reads = true;
  Engine engine = open();
  const Completion completion = answer(engine, job);
  if (faults.refused_direct_reads == 0) GTEST_SKIP() << "this file system has no O_DIRECT";
  EXPECT_EQ(completion.cached_tokens, 1280);
  EXPECT_TRUE(same(completion, expected));
  EXPECT_THAT(engine.take_warnings(), IsEmpty());
}

TEST_P(Mounts, ThatMapOwnersWorkButAnothersFolderIsRefused) {
  constexpr uid_t kOther = 54321;
  fs::create_directory(folder());
  if (chown(folder().c_str(), kOther, kOther) != 0)
    GTEST_SKIP() << "only root can make another user's folder";
  for (const fs::path& path : {scratch.path(), folder(), checkpoint.path()})
    fs::permissions(path, fs::perms::all);
  const auto is_refused = testing::ThrowsMessage<FileError>(HasSubstr("another user's"));
  EXPECT_THAT([&] { open(); }, is_refused);
  EXPECT_TRUE(fs::is_empty(folder()));
  {
    // New files then belong to that user, as on such a mount, while the process remains root.
    setfsuid(kOther);
    const Finally restore([] { setfsuid(0); });
    after_restart(job_of(200));
    EXPECT_EQ(after_restart(job_of(200)).cached_tokens, 128);
  }

  fs::remove_all(folder());
  fs::create_directory_symlink(checkpoint.path(), folder());
  ASSERT_EQ(lchown(folder().c_str(), kOther, kOther), 0);
  EXPECT_THAT([&] { open(); }, is_refused);
}

INSTANTIATE_TEST_SUITE_P(Tiers, Mounts, testing::Values(kReadDirectly), testing::PrintToStringParamName());

}  // namespace
}  // namespace farspan
