// The prefix cache that outlives its process.

#include <fstream>

#include "cache/disk/disk_tier.h"
#include "cache/tiers/tiered.h"
#include "core/error.h"
#include "engine/runner.h"
#include "farspan/cache_folder.h"
#include "platform/mapped_file.h"

namespace farspan {
namespace {

using testing::IsEmpty;

using Lasting = Tiered;

TEST_P(Lasting, ARestartedEngineTakesUpADocumentInStepsOf128) {
  Job job = job_of(2500);
  EXPECT_EQ(after_restart(job, {.kvcache_block_size = 1024}).cached_tokens, 0);
  const std::vector<fs::path> runs = entries(".run");
  std::ranges::fill(std::span(job.prompt).last(30), 7);  // another question
  const Completion expected = cold(job);
  for (const EngineOptions& options :
       {EngineOptions{.kvcache_block_size = 16}, EngineOptions{.threads = 2, .kv_memory = min_memory()}}) {
    Engine engine = open(options);
    EXPECT_EQ(engine.stats().disk_bytes_read, 0);
    const Completion completion = answer(engine, job);
    EXPECT_EQ(completion.cached_tokens, 2432);
    EXPECT_TRUE(same(completion, expected));
  }
  EXPECT_EQ(entries(".run"), runs);
}

TEST_P(Lasting, ASaltKeepsItsPrefixesApart) {
  Job job = job_of(300);
  const Completion expected = cold(job);
  for (const int64_t cached : {0, 256}) {
    for (const char* salt : {"a", "b", ""}) {
      job.params.cache_salt = salt;
      const Completion completion = after_restart(job);
      EXPECT_EQ(completion.cached_tokens, cached);
      EXPECT_TRUE(same(completion, expected));
    }
  }
}

TEST_P(Lasting, AnAnswerIsKeptForTheNextTurn) {
  Job job = job_of(300, 0, 250);
  const Tokens reply = after_restart(job).tokens;
  job.prompt.insert(job.prompt.end(), reply.begin(), reply.end());
  job.params.max_tokens = 4;
  const Completion next = after_restart(job);
  EXPECT_EQ(next.cached_tokens, 512);
  EXPECT_TRUE(same(next, cold(job)));
}

TEST_P(Lasting, TheCapEvictsTheLeastRecentlyUsedPrefix) {
  after_restart(job_of(1100, 1));
  const EngineOptions capped{.kv_disk = bytes_on_disk() * 9 / 4};
  after_restart(job_of(1100, 2), capped);
  EXPECT_EQ(after_restart(job_of(1100, 1), capped).cached_tokens, 1024);
  after_restart(job_of(1100, 3), capped);
  EXPECT_LE(bytes_on_disk(), *capped.kv_disk);
  EXPECT_EQ(after_restart(job_of(1100, 1), capped).cached_tokens, 1024);
  EXPECT_EQ(after_restart(job_of(1100, 3), capped).cached_tokens, 1024);
  EXPECT_LT(after_restart(job_of(1100, 2), capped).cached_tokens, 1024);
}

INSTANTIATE_TEST_SUITE_P(Tiers, Lasting, testing::Values(kDense, kSparse, kCompressed, kHybrid),
                         testing::PrintToStringParamName());

using Snapshots = Tiered;

TEST_P(Snapshots, ADocumentThatLosesItsEndGoesOnFromAnEarlierSnapshot) {
  const EngineOptions longer{.hf_overrides = R"({"max_position_embeddings": 16384})"};
  const Job job = job_of(8192 + 1200);
  const Completion first = after_restart(job, longer);
  after_restart(job, longer);
  EngineOptions capped = longer;
  std::vector<fs::path> by_age = entries();
  std::ranges::sort(by_age, {}, [](const fs::path& path) { return fs::last_write_time(path); });
  capped.kv_disk =
      bytes_on_disk() - static_cast<int64_t>(fs::file_size(by_age[0]) + fs::file_size(by_age[1]));
  open(capped);
  const Completion later = after_restart(job, longer);
  EXPECT_GE(later.cached_tokens, 8192);
  EXPECT_LT(later.cached_tokens, 9344);
  EXPECT_TRUE(same(later, first));
}

INSTANTIATE_TEST_SUITE_P(Tiers, Snapshots, testing::Values(kCompressed), testing::PrintToStringParamName());

using CacheFolder = Tiered;

TEST_P(CacheFolder, StaysUnderItsCapAndUsefulThroughClearing) {
  constexpr int64_t kCap = 1 << 20;
  Engine engine = open({.kv_memory = min_memory(), .kv_disk = kCap});
  uint32_t seed = 0;
  for (int64_t round = 1; round <= 2; ++round) {
    while (engine.stats().disk_bytes_written < round * (trials(10) + 1) * kCap) {
      answer(engine, job_of(600, ++seed));
      ASSERT_LE(bytes_on_disk(), kCap);
    }
    EXPECT_EQ(answer(engine, job_of(600, seed - 1)).cached_tokens, 512);
    EXPECT_EQ(engine.stats().kv_bytes_disk, bytes_on_disk());
    EXPECT_GT(clear_cache(scratch.path()).bytes, kCap / 2);
    EXPECT_FALSE(fs::exists(folder()));
    EXPECT_TRUE(same(answer(engine, job_of(600, seed)), cold(job_of(600, seed))));
  }
}

TEST_P(CacheFolder, WhatChangesTheValuesChangesTheKey) {
  const Job job = job_of(300);
  const auto misses = [&](const EngineOptions& options) {
    const Completion completion = Engine(checkpoint.path(), options).generate(job.prompt, job.params);
    EngineOptions resident = options;
    resident.kv_dir.reset();
    return completion.cached_tokens == 0 &&
           same(completion, Engine(checkpoint.path(), resident).generate(job.prompt, job.params));
  };
  EngineOptions float32 = on_disk();
  float32.dtype = "float32";
  EXPECT_TRUE(misses(on_disk()));
  EXPECT_FALSE(misses(on_disk()));
  EXPECT_TRUE(misses(float32));
  EXPECT_TRUE(misses(on_disk({.kv_cache_dtype = "fp8"})));
  EXPECT_TRUE(misses(on_disk({.hf_overrides = R"({"rope_scaling": {"rope_type": "linear", "factor": 2}})"})));
  if (std::getenv("FARSPAN_ISA") == nullptr) {
    setenv("FARSPAN_ISA", "reference", 1);
    EXPECT_TRUE(misses(on_disk()));
    unsetenv("FARSPAN_ISA");
  }

  const std::string config(MappedFile(checkpoint.path() / "config.json").bytes());
  checkpoint.write("config.json", config + "\r\n");
  EXPECT_FALSE(misses(on_disk()));
  checkpoint.write("config.json", R"({"rope_scaling": {"rope_type": "linear", "factor": 3},)" +
                                      config.substr(config.find('{') + 1));
  EXPECT_TRUE(misses(on_disk()));

  // In place, with the size and the time of the last change as they were.
  const fs::path weights = checkpoint.path() / "model.safetensors";
  const auto modified = fs::last_write_time(weights);
  std::fstream(weights, std::ios::in | std::ios::out).seekp(-200, std::ios::end) << "\x10\x3f";
  fs::last_write_time(weights, modified);
  EXPECT_TRUE(misses(on_disk()));

  // Entries under other keys make way.
  EXPECT_GE(list_cache(scratch.path()).size(), 5);
  after_restart(job_of(3000), {.kv_disk = 3000 * bytes_per_token()});
  EXPECT_EQ(list_cache(scratch.path()).size(), 1);
}

TEST_P(CacheFolder, IsPrivateListedAndClearedOfFarspansFilesAlone) {
  after_restart(job_of(1300));
  after_restart(job_of(300, 1));
  constexpr auto kOthers = fs::perms::group_all | fs::perms::others_all;
  EXPECT_EQ(fs::status(folder()).permissions() & kOthers, fs::perms::none);
  for (const fs::path& path : entries()) EXPECT_EQ(fs::status(path).permissions() & kOthers, fs::perms::none);

  const std::vector<CachedModel> models = list_cache(scratch.path());
  ASSERT_EQ(models.size(), 1);
  EXPECT_EQ(models[0].tokens, 1280 + 256);
  EXPECT_THAT(models[0].prefixes, testing::ElementsAre(testing::Field(&CachedPrefix::tokens, 256),
                                                       testing::Field(&CachedPrefix::tokens, 1280)));

  scratch.write("notes.run", "mine");
  scratch.write("farspan-kv/notes.run", "mine too");
  fs::create_symlink(scratch.path() / "notes.run", folder() / (std::string(32, 'a') + ".run"));
  EXPECT_EQ(clear_cache(scratch.path()).bytes, models[0].bytes);
  EXPECT_THAT(list_cache(scratch.path()), IsEmpty());
  EXPECT_EQ(entries().size(), 2);
  EXPECT_EQ(MappedFile(scratch.path() / "notes.run").bytes(), "mine");
}

TEST_P(CacheFolder, ClearingSparesARunningRequest) {
  const Job job = job_of(2500, 0, 8);
  Engine engine = open({.kv_memory = min_memory()});
  const auto clear = [&](const Update& update) {
    if (update.token && update.finish_reason == FinishReason::none) {
      EXPECT_GT(clear_cache(scratch.path()).files_kept, 0);
    }
    return true;
  };
  EXPECT_TRUE(same(engine.generate(job.prompt, job.params, clear), cold(job)));
  EXPECT_THAT(engine.take_warnings(), IsEmpty());
}

// Users keep these files from one release to the next. To change them, raise kCacheFormatVersion and read the
// old ones too.
TEST_P(CacheFolder, TheFormatIsAsReleased) {
  const Runner runner(checkpoint.path(), in_memory({.kv_cache_dtype = "fp8"}));
  DiskTier disk(runner.layout(), {.kv_dir = scratch.path(), .identity = "some model", .label = "a label"});
  std::vector<std::byte> page(runner.layout().page_bytes);
  for (size_t i = 0; i < page.size(); ++i) page[i] = static_cast<std::byte>(i * i >> 3);
  const std::vector<std::byte*> tracks(runner.layout().tracks.size(), page.data());
  disk.store(std::array{disk.contents_after(nullptr, tiny_tokens(128), true)}, std::array{tracks}, 0);

  ASSERT_EQ(entries().size(), 1);
  EXPECT_EQ(entries()[0].filename(), "ccfe4d7d3b039cc47cd44703d18725b3.run");
  EXPECT_EQ(Digest::of(MappedFile(entries()[0]).bytes()).hex(), "1defaf66482e407309d6c4cce00435d7");
}

INSTANTIATE_TEST_SUITE_P(Tiers, CacheFolder, testing::Values(kDense), testing::PrintToStringParamName());

}  // namespace
}  // namespace farspan
