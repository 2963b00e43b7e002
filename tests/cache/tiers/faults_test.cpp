// No fault of the disk gives a wrong answer, a hang or a crash.

#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <memory>
#include <random>

#include "cache/tiers/tiered.h"
#include "support/disk_faults.h"

namespace farspan {
namespace {

using testing::HasSubstr;

enum class Damage : uint8_t { flip_in_header, flip_anywhere, flip_everywhere, cut, empty, remove, count };

void damage(const fs::path& path, Damage kind, std::mt19937& random) {
  const auto size = static_cast<int64_t>(fs::file_size(path));
  std::fstream file(path, std::ios::in | std::ios::out);
  const auto flip = [&](int64_t offset) {
    const int byte = file.seekg(offset).get();
    file.seekp(offset).put(static_cast<char>(byte ^ 0x10));
  };
  if (kind == Damage::flip_in_header) flip(static_cast<int64_t>(random() % std::min<int64_t>(size, 700)));
  if (kind == Damage::flip_anywhere) flip(static_cast<int64_t>(random() % size));
  for (int64_t at = 4500; kind == Damage::flip_everywhere && at < size; at += 40) flip(at);
  if (kind == Damage::cut) fs::resize_file(path, random() % size);
  if (kind == Damage::empty) fs::resize_file(path, 0);
  if (kind == Damage::remove) fs::remove(path);
}

// The child's exit status is whether `body` held.
pid_t start_process(const std::function<bool()>& body) {
  const pid_t child = fork();
  if (child == 0) _exit(body() ? 0 : 1);
  return child;
}

int status_of(pid_t child) {
  int status = -1;
  waitpid(child, &status, 0);
  return status;
}

class Faults : public Tiered {
 protected:
  const Job job = job_of(1300, 0, 6);
  const Completion expected = cold_once(1300, 6);
  const EngineOptions tight{.kv_memory = memory_for(128)};
};

TEST_P(Faults, ADamagedEntryIsAMissAndIsMended) {
  std::mt19937 random;
  after_restart(job);
  int64_t counted = 0;
  for (int trial = 0; trial < static_cast<int>(Damage::count) * trials(2); ++trial) {
    SCOPED_TRACE(trial);
    const std::vector<fs::path> files = entries(trial % 2 == 0 ? ".run" : "");
    damage(files[random() % files.size()], Damage(trial % static_cast<int>(Damage::count)), random);
    Engine engine = open(trial % 3 == 0 ? EngineOptions{} : tight);
    EXPECT_TRUE(same(answer(engine, job), expected));
    counted += engine.stats().disk_damaged_entries;
    EXPECT_EQ(after_restart(job).cached_tokens, 1280);
  }
  EXPECT_GE(counted, 2);
}

TEST_P(Faults, ALivePageThatIsLostIsComputedAgain) {
  std::mt19937 random;
  for (const Damage kind : {Damage::flip_everywhere, Damage::cut, Damage::remove}) {
    fs::remove_all(folder());
    Engine engine = open(tight);
    int tokens = 0;
    const auto strike = [&](const Update& update) {
      if (!update.token || ++tokens != 2) return true;
      for (const fs::path& path : entries()) damage(path, kind, random);
      return true;
    };
    EXPECT_TRUE(same(engine.generate(job.prompt, job.params, strike), expected));
    EXPECT_GT(engine.stats().disk_damaged_entries, 0);
    EXPECT_THAT(engine.take_warnings(), testing::Contains(HasSubstr("computed again")));
  }
}

TEST_P(Faults, TheFolderMayVanishAndItsLockBeDamaged) {
  Engine engine = open(tight);
  int tokens = 0;
  const auto strike = [&](const Update& update) {
    std::error_code still_writing;
    if (update.token && ++tokens == 2) fs::remove_all(scratch.path(), still_writing);
    return true;
  };
  EXPECT_TRUE(same(engine.generate(job.prompt, job.params, strike), expected));
  scratch.write("farspan-kv/lock", "nonsense, and more than sixteen bytes");
  Engine next = open();
  EXPECT_EQ(answer(next, job).cached_tokens, 1280);
  EXPECT_NEAR(next.stats().kv_bytes_disk, bytes_on_disk(), 32);
}

TEST_P(Faults, AFullDiskIsAWarningAndWritesResume) {
  DiskFaults faults;
  faults.full = true;
  Engine engine = open();
  EXPECT_TRUE(same(answer(engine, job), expected));
  EXPECT_THAT(engine.take_warnings(), testing::ElementsAre(HasSubstr("No space left")));
  EXPECT_THAT(entries(), testing::IsEmpty());
  faults.full = false;
  answer(engine, job);
  EXPECT_EQ(after_restart(job).cached_tokens, 1280);
}

TEST_P(Faults, OnAFullDiskOlderEntriesMakeWay) {
  after_restart(job_of(300, 1));
  DiskFaults faults;
  faults.full_until_a_removal = true;
  Engine engine = open(tight);
  EXPECT_TRUE(same(answer(engine, job), expected));
  EXPECT_THAT(engine.take_warnings(), testing::IsEmpty());
  EXPECT_EQ(after_restart(job).cached_tokens, 1280);
}

TEST_P(Faults, AnotherEnginesFileUnderAnOldNameIsNoDamage) {
  Engine engine = open(tight);
  answer(engine, job);
  fs::remove_all(folder());
  after_restart(job_of(300));  // the same first page, in a shorter run file
  EXPECT_TRUE(same(answer(engine, job), expected));
  EXPECT_EQ(engine.stats().disk_damaged_entries, 0);
}

TEST_P(Faults, AForkedChildLeavesItsParentsFilesAlone) {
  auto engine = std::make_unique<Engine>(
      checkpoint.path(), on_disk({.enable_prefix_caching = false, .kv_memory = tight.kv_memory}));
  const RequestId id = engine->submit(job.prompt, job.params);
  while (engine->stats().generated_tokens == 0) engine->step();
  const std::vector<fs::path> spills = entries(".spill");
  ASSERT_FALSE(spills.empty());
  const auto leave = [&] {
    engine->cancel(id);
    engine.reset();
    return true;
  };
  EXPECT_EQ(status_of(start_process(leave)), 0);
  EXPECT_EQ(entries(".spill"), spills);
}

TEST_P(Faults, OnAFullDiskOnlyTheContextThatFitsNowhereFails) {
  DiskFaults faults;
  Engine engine = open(tight);
  faults.full = true;
  const Job small = job_of(100, 1, 30);
  const std::vector<Completion> completions = run_together(engine, {job_of(3000), small});
  EXPECT_EQ(completions[0].finish_reason, FinishReason::error);
  EXPECT_TRUE(same(completions[1], cold(small)));
  EXPECT_THAT([&] { answer(engine, job_of(3000)); },
              testing::ThrowsMessage<FileError>(HasSubstr("fits nowhere")));
  EXPECT_EQ(engine.stats().pages_live, 0);
  faults.full = false;
  EXPECT_TRUE(same(answer(engine, job), expected));
}

TEST_P(Faults, AReadOnlyFolderStillGivesHits) {
  after_restart(job);
  DiskFaults faults;
  faults.read_only = true;
  Engine engine = open(tight);
  const Completion completion = answer(engine, job);
  EXPECT_EQ(completion.cached_tokens, 1280);
  EXPECT_TRUE(same(completion, expected));
  EXPECT_THAT(engine.take_warnings(), testing::ElementsAre(HasSubstr("Read-only")));
  if (entries(".tail").empty()) {  // A snapshot's bytes would count as room.
    EXPECT_THAT([&] { answer(engine, job_of(3000)); },
                testing::ThrowsMessage<std::invalid_argument>(HasSubstr("choose another kv_dir")));
  }

  std::mt19937 random;
  for (const fs::path& path : entries()) damage(path, Damage::flip_everywhere, random);
  EXPECT_TRUE(same(after_restart(job), expected));
}

TEST_P(Faults, ADiskThatLosesEverythingFailsTheRequestAndNotTheEngine) {
  DiskFaults faults;
  Engine engine = open(tight);
  faults.unreadable = true;
  EXPECT_THAT([&] { answer(engine, job_of(3000)); },
              testing::ThrowsMessage<FileError>(HasSubstr("check the disk")));
  faults.unreadable = false;
  EXPECT_TRUE(same(answer(engine, job), expected));
}

TEST_P(Faults, AfterAKillAtAnyMomentTheNextAnswerIsTheColdOne) {
  const auto run = [&](int64_t killed_at) {
    DiskFaults faults;
    faults.killed_at = killed_at;
    after_restart(job, tight);
    return faults.changes.load();
  };
  const int64_t changes = run(-1);
  std::mt19937 random;
  int64_t cached = 0;
  for (int trial = 0; trial < trials(GetParam().family == Family::qwen3 ? 100 : 6); ++trial) {
    fs::remove_all(folder());
    const auto moment = static_cast<int64_t>(random() % (changes * 9 / 10));
    ASSERT_EQ(status_of(start_process([&] { return run(moment) > 0; })), SIGKILL) << moment;
    const Completion next = after_restart(job, tight);
    EXPECT_TRUE(same(next, expected)) << moment;
    EXPECT_EQ(after_restart(job).cached_tokens, 1280) << moment;
    cached += next.cached_tokens;
  }
  if (GetParam().family == Family::qwen3) {
    EXPECT_GT(cached, 0);
  }
}

TEST_P(Faults, TwoProcessesShareAFolderAndItsCap) {
  after_restart(job);
  const int64_t cap = bytes_on_disk() * 5 / 2;
  fs::remove_all(folder());
  const auto work = [&](uint32_t seed) {
    DiskFaults faults;
    faults.max_delay = 500;
    Engine engine = open({.kv_memory = tight.kv_memory, .kv_disk = cap});
    bool right = same(answer(engine, job), expected);
    for (const uint32_t own : {seed, seed + 1})
      right &= same(answer(engine, job_of(700, own)), cold(job_of(700, own)));
    return right && same(answer(engine, job), expected);
  };
  const pid_t other = start_process([&] { return work(10); });
  EXPECT_TRUE(work(20));
  EXPECT_EQ(status_of(other), 0);
  EXPECT_LE(bytes_on_disk(), cap);
  EXPECT_THAT(entries(".spill"), testing::IsEmpty());
}

INSTANTIATE_TEST_SUITE_P(Tiers, Faults, testing::Values(kDense, kSparse, kCompressed, kReadDirectly),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace farspan
