// Entries of an earlier release are computed again. tests/python/cli/test_refresh.py has a folder that one
// wrote.

#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <sstream>

#include "cache/tiers/tiered.h"
#include "engine/runner.h"
#include "farspan/cache_folder.h"
#include "plan/released_keys.h"
#include "support/disk_faults.h"
#include "support/paths.h"

namespace farspan {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

TEST(ReleasedKeys, AreThoseThatTheReleaseWrote) {
  const std::map<std::string, Family> families{{"qwen3", Family::qwen3},
                                               {"qwen3_moe", Family::qwen3_moe},
                                               {"deepseek_v3", Family::deepseek_v3},
                                               {"deepseek_v32", Family::deepseek_v32},
                                               {"deepseek_v4", Family::deepseek_v4},
                                               {"deepseek_v4_quantised", Family::deepseek_v4_quantised}};
  const ScratchFolder hub;
  for (const auto& [name, family] : families) hub_snapshot(TinyCheckpoint(family).path(), hub.path() / name);

  std::ifstream table(fs::path(test::kDataFolder) / "kv-0.1.0/keys.txt");
  int rows = 0;
  for (std::string line; std::getline(table, line); ++rows) {
    std::istringstream words(line);
    std::string family;
    std::string processor;
    std::string quantization;
    std::string key;
    EngineOptions options;
    words >> family >> processor >> options.dtype >> options.kv_cache_dtype >> quantization >> key;
    std::getline(words, options.hf_overrides);
    if (quantization != "-") options.quantization = quantization;

    const fs::path folder = hub.path() / family / "snapshots/commit";
    const Checkpoint checkpoint(folder);
    const ModelSpec spec = describe_model(Config::load(folder, options.hf_overrides), &checkpoint);
    const std::string shards = release_0_1::shards_identity(checkpoint);
    EXPECT_EQ(release_0_1::cache_key(folder, options, spec, processor, {}, shards).hex(), key) << line;
  }
  EXPECT_EQ(rows, 51);
}

// A tree of prompts and an answer, stored today and then put under the key of the release.
class Refreshing : public Tiered {
 protected:
  Refreshing() {
    Job branch = job_of(700, 1);
    std::ranges::fill(std::span(branch.prompt).subspan(400), 7);
    jobs = {job_of(1200, 1), job_of(200, 2, 70), branch};
    for (const Job& job : jobs) answers.push_back(after_restart(job));
    snapshots = entries(".tail");
    prefixes = prefix_lengths();
    put_under(Runner(checkpoint.path(), on_disk()).disk()->outdated_key());
    outdated = entries();
  }

  // The payload is never read, and stays as it is.
  void put_under(const Digest& key) const {
    std::multimap<int64_t, std::pair<fs::path, EntryHeader>> by_position;
    for (const fs::path& path : entries()) {
      const EntryHeader header = EntryHeader::read(path).value();
      by_position.emplace(header.position + (path.extension() == ".tail" ? 1 : 0), std::pair(path, header));
    }
    std::map<Digest, Digest> renamed{{by_position.begin()->second.second.key, key}};
    for (auto& [position, entry] : by_position) {
      auto& [path, header] = entry;
      Digest digest = header.parent;
      for (int64_t page = 0; page < header.pages(); ++page) {
        renamed[digest.then(header.tokens_of(page))] = renamed.at(digest).then(header.tokens_of(page));
        digest = digest.then(header.tokens_of(page));
      }
      header.key = key;
      header.parent = renamed.at(header.parent);
      header.label = "as in the release";
      const auto used = fs::last_write_time(path);
      std::fstream(path, std::ios::in | std::ios::out) << header.encode();
      fs::last_write_time(path, used);
      fs::rename(path,
                 folder() / (header.parent.then(header.tokens_of(0)).hex() + path.extension().string()));
    }
  }

  RefreshedCache refresh(const EngineOptions& options = {}, const RefreshProgress& progress = {},
                         const Interrupt& interrupt = {}) const {
    return refresh_cache(checkpoint.path(), on_disk(options), progress, interrupt);
  }
  // The most recently used comes first.
  std::vector<int64_t> prefix_lengths() const {
    std::vector<int64_t> lengths;
    for (const CachedModel& model : list_cache(scratch.path())) {
      for (const CachedPrefix& prefix : model.prefixes) lengths.push_back(prefix.tokens);
    }
    return lengths;
  }
  void expect_refreshed() {
    ASSERT_THAT(list_cache(scratch.path()), ElementsAre(testing::Field(&CachedModel::outdated, false)));
    EXPECT_EQ(prefix_lengths(), prefixes);
    EXPECT_EQ(entries(".tail"), snapshots);
    Engine engine = open();
    for (size_t i = 0; i < jobs.size(); ++i) {
      const Completion completion = answer(engine, jobs[i]);
      EXPECT_EQ(completion.cached_tokens, std::ssize(jobs[i].prompt) / 128 * 128);
      EXPECT_TRUE(same(completion, answers[i]));
    }
    EXPECT_THAT(engine.take_warnings(), IsEmpty());
  }

  static constexpr int64_t kTokens = 1152 + 256 + 256;
  std::vector<Job> jobs;
  std::vector<Completion> answers;
  std::vector<fs::path> snapshots;
  std::vector<int64_t> prefixes;
  std::vector<fs::path> outdated;
};

TEST_P(Refreshing, KeepsEveryBranchAndSnapshotInTheirOrderOfUse) {
  EXPECT_THAT(prefixes, ElementsAre(640, 256, 1152));
  EXPECT_TRUE(list_cache(scratch.path()).at(0).outdated);
  std::vector<int64_t> reports;
  const RefreshedCache result =
      refresh({.max_model_len = 300, .kv_memory = min_memory()}, [&](int64_t done, int64_t total) {
        EXPECT_EQ(total, kTokens);
        reports.push_back(done);
      });
  EXPECT_TRUE(std::ranges::is_sorted(reports));
  EXPECT_EQ(reports.back(), kTokens);
  EXPECT_EQ(result.tokens, kTokens);
  EXPECT_EQ(result.files_removed, std::ssize(outdated));
  EXPECT_THAT(result.failures, IsEmpty());
  EXPECT_THAT(result.others, IsEmpty());
  EXPECT_EQ(refresh().tokens, 0);
  expect_refreshed();
}

TEST_P(Refreshing, GoesOnAfterAnInterruptOrAKill) {
  int64_t done = 0;
  const RefreshedCache first = refresh(
      {.max_num_batched_tokens = 256}, [&](int64_t tokens, int64_t) { done = tokens; },
      [&] { return done > 1000; });
  EXPECT_TRUE(first.interrupted);
  EXPECT_GT(first.files_removed, 0);
  int kills = 0;
  for (int status = SIGKILL; status != 0; ++kills) {
    const pid_t child = fork();
    if (child == 0) {
      DiskFaults faults;
      faults.killed_at = 3 + 7 * kills;
      _exit(refresh().failures.empty() ? 0 : 1);
    }
    waitpid(child, &status, 0);
    ASSERT_THAT(status, testing::AnyOf(0, SIGKILL));
  }
  EXPECT_GT(kills, 2);
  expect_refreshed();
}

TEST_P(Refreshing, WithoutRoomLosesNothing) {
  const EngineOptions other{.hf_overrides = R"({"rope_theta": 4096.0})"};
  after_restart(job_of(300, 3), other);
  const std::vector<fs::path> before = entries();
  const auto fails_for = [](const char* cause) {
    return testing::ThrowsMessage<FileError>(HasSubstr(cause));
  };
  EXPECT_THAT([&] { refresh({.kv_disk = bytes_on_disk() / 2}); }, fails_for("at its cap"));
  EXPECT_THAT([&] { refresh({.kv_disk = bytes_on_disk() + 100}); }, fails_for("at its cap"));
  {
    DiskFaults faults;
    faults.full = true;
    EXPECT_THAT([&] { refresh(); }, fails_for("No space left"));
  }
  EXPECT_EQ(entries(), before);

  const RefreshedCache result = refresh();
  EXPECT_EQ(result.tokens, kTokens);
  EXPECT_THAT(result.others, ElementsAre(testing::Field(&CachedModel::tokens, 256)));
  EXPECT_EQ(after_restart(job_of(300, 3), other).cached_tokens, 256);
}

INSTANTIATE_TEST_SUITE_P(Tiers, Refreshing, testing::Values(kDense, kCompressed),
                         testing::PrintToStringParamName());

using OutdatedKey = Refreshing;

TEST_P(OutdatedKey, IsMentionedOnceAndOnlyByItsOwnEngine) {
  EXPECT_THAT(open({.kv_cache_dtype = "fp8"}).take_warnings(), IsEmpty());
  EXPECT_EQ(refresh({.kv_cache_dtype = "fp8"}).files_removed, 0);
  Engine engine = open();
  EXPECT_THAT(engine.take_warnings(),
              ElementsAre(HasSubstr("farspan cache refresh " + scratch.path().string())));
  EXPECT_EQ(answer(engine, jobs[0]).cached_tokens, 0);
  EXPECT_THAT(engine.take_warnings(), IsEmpty());
}

TEST_P(OutdatedKey, IsMentionedWhenAPromptWouldHaveHit) {
  fs::rename(folder(), scratch.path() / "aside");
  Engine engine = open();
  fs::remove_all(folder());
  fs::rename(scratch.path() / "aside", folder());
  answer(engine, job_of(200, 9));
  EXPECT_THAT(engine.take_warnings(), IsEmpty());
  answer(engine, jobs[1]);
  EXPECT_THAT(engine.take_warnings(), ElementsAre(HasSubstr("farspan cache refresh")));
}

TEST_P(OutdatedKey, OfEntriesWhoseFirstTokensAreGoneIsLeft) {
  for (const fs::path& path : entries()) {
    if (EntryHeader::read(path).value().pages() == 8) fs::remove(path);
  }
  const RefreshedCache result = refresh();
  EXPECT_EQ(result.tokens, 256);
  EXPECT_THAT(result.others, ElementsAre(testing::Field(&CachedModel::tokens, 128 + 256)));
  EXPECT_THAT(open().take_warnings(), IsEmpty());
}

TEST_P(OutdatedKey, OfAPrefixAsLongAsTheModelIsRefreshed) {
  const EngineOptions shorter{.hf_overrides = R"({"max_position_embeddings": 256})"};
  clear_cache(scratch.path());
  open(shorter).logits(tiny_tokens(256), 1);
  put_under(Runner(checkpoint.path(), on_disk(shorter)).disk()->outdated_key());
  EXPECT_EQ(refresh(shorter).tokens, 256);
}

INSTANTIATE_TEST_SUITE_P(Tiers, OutdatedKey, testing::Values(kDense), testing::PrintToStringParamName());

}  // namespace
}  // namespace farspan
