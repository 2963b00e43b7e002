// Weights that change on the disk, between engines or under one.

#include <gmock/gmock.h>
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <fstream>

#include "checkpoint/checkpoint.h"
#include "core/error.h"
#include "engine/harness.h"
#include "farspan/cache_folder.h"
#include "platform/mapped_file.h"

namespace farspan {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

// In place, as `cp` does.
void change_a_weight(const fs::path& file, int64_t from_end = 200) {
  std::fstream(file, std::ios::in | std::ios::out).seekp(-from_end, std::ios::end) << "\x10\x3f";
}

class ChangedWeights : public testing::Test {
 protected:
  ChangedWeights() { fs::last_write_time(weights, fs::last_write_time(weights) - 1h); }

  Engine open() const { return Engine(checkpoint.path(), {.threads = 2, .kv_dir = kv_dir.path()}); }
  Completion answer(Engine& engine) const { return engine.generate(job.prompt, job.params); }
  void expect_refusal(Engine& engine) const {
    EXPECT_THAT(
        [&] { answer(engine); },
        testing::ThrowsMessage<FileError>(testing::HasSubstr(weights.string() + ": the file was changed")));
    EXPECT_THAT(list_cache(kv_dir.path()), testing::IsEmpty());
  }

  const TinyCheckpoint checkpoint{Family::deepseek_v4_quantised};  // whose experts are read at each step
  const fs::path weights = checkpoint.path() / "model.safetensors";
  const ScratchFolder kv_dir;
  const Job job{tiny_tokens(140), sampled(1, 2)};
};

TEST_F(ChangedWeights, BetweenStepsAreAnErrorThatNamesTheFile) {
  Engine engine = open();
  change_a_weight(weights);
  expect_refusal(engine);
  expect_refusal(engine);
}

TEST_F(ChangedWeights, AreNoticedThoughTheirTimeIsSetBack) {
  Engine engine = open();
  const auto modified = fs::last_write_time(weights);
  change_a_weight(weights);
  fs::last_write_time(weights, modified);
  expect_refusal(engine);
}

TEST_F(ChangedWeights, ThatAreCutWithinAStepAreAnErrorAndNoSignal) {
  Engine engine = open();
  std::signal(SIGBUS, SIG_DFL);  // as another library may, after the load
  engine.add_hook("layers.0.x_normed", [&](const Tap&) {
    fs::resize_file(weights, 0);
    return false;
  });
  expect_refusal(engine);
}

TEST_F(ChangedWeights, ThatAreCutWhileTheyAreLoadedAreAnError) {
  const Checkpoint opened(checkpoint.path());
  const auto load = [&] {
    const Tensor head = opened.tensor("head.weight");
    fs::resize_file(weights, 100);
    require(*head.at<uint8_t>() != 0, "a misleading complaint");
  };
  EXPECT_THAT([&] { opened.read_unchanged(load); },
              testing::ThrowsMessage<FileError>(testing::HasSubstr(weights.string())));
}

TEST_F(ChangedWeights, ThatAreReplacedRemovedOrGivenAnotherModeGoOnWorking) {
  Engine engine(checkpoint.path(), {.threads = 1, .enable_prefix_caching = false});
  const Completion expected = answer(engine);
  fs::permissions(weights, fs::perms::owner_read);
  EXPECT_TRUE(same(answer(engine), expected));
  fs::rename(weights, checkpoint.path() / "old");
  checkpoint.write("model.safetensors", "other weights");
  EXPECT_TRUE(same(answer(engine), expected));
  fs::remove(checkpoint.path() / "old");
  EXPECT_TRUE(same(answer(engine), expected));
}

TEST_F(ChangedWeights, LeaveOtherBusErrorsToTheHandlerThatWasThere) {
  checkpoint.write("other", "mapped by someone else");
  const auto fault_elsewhere = [&](void (*handler)(int)) {
    const MappedFile other(checkpoint.path() / "other");
    std::signal(SIGBUS, handler);
    const Checkpoint opened(checkpoint.path());
    fs::resize_file(checkpoint.path() / "other", 0);
    _exit(other.bytes()[0]);
  };
  EXPECT_EXIT(fault_elsewhere([](int) { _exit(42); }), testing::ExitedWithCode(42), "");
  checkpoint.write("other", "mapped by someone else");
  EXPECT_EXIT(fault_elsewhere(SIG_DFL), testing::KilledBySignal(SIGBUS), "");
}

// The file is larger than the sample, and kUnsampled bytes from its end lies a weight outside that.
class HubBlobs : public testing::Test {
 protected:
  HubBlobs() {
    constexpr int64_t kBytes = 32 << 20;
    model.write("config.json", "{}");
    model.write("model.safetensors",
                safetensors_bytes(
                    text(R"({{"a":{{"dtype":"U8","shape":[{0}],"data_offsets":[0,{0}]}}}})", kBytes), ""));
    const fs::path file = model.path() / "model.safetensors";
    fs::resize_file(file, fs::file_size(file) + kBytes);
  }

  // The file looks as it would a while after its download.
  fs::path download(const std::string& name, const fs::path& blob = "blobs/" + std::string(64, 'a')) const {
    fs::path snapshot = hub_snapshot(model.path(), hubs.path() / name, blob);
    fs::last_write_time(snapshot / "model.safetensors", fs::file_time_type::clock::now() - 1h);
    fs::remove(snapshot / "model.safetensors");
    fs::create_symlink("../.." / blob, snapshot / "model.safetensors");
    return snapshot;
  }
  static std::string identity(const fs::path& folder) { return Checkpoint(folder).identity(); }

  static constexpr int64_t kUnsampled = 6000;
  const ScratchFolder model;
  const ScratchFolder hubs;
};

TEST_F(HubBlobs, AreKnownByTheirHashInEitherLayout) {
  const std::string hash(64, 'a');
  const std::string first = identity(download("first"));
  EXPECT_EQ(identity(download("again")), first);
  EXPECT_EQ(identity(download("by digits", "blobs/aa/" + hash)), first);
  EXPECT_NE(identity(download("other", "blobs/" + std::string(64, 'b'))), first);

  const std::string shared = "blobs/cc/" + std::string(64, 'c');
  const fs::path snapshot = download("shared", shared);
  fs::create_symlink("../" + shared, hubs.path() / "shared/blobs" / hash);
  fs::remove(snapshot / "model.safetensors");
  fs::create_symlink("../../blobs/" + hash, snapshot / "model.safetensors");
  EXPECT_EQ(identity(snapshot), first);
}

TEST_F(HubBlobs, ThatAreOverwrittenAreOthers) {
  const fs::path snapshot = download("model");
  const fs::path file = snapshot / "model.safetensors";
  const auto downloaded = fs::last_write_time(file);
  const std::string first = identity(snapshot);

  change_a_weight(file, kUnsampled);
  fs::last_write_time(file, downloaded + 2h);
  const std::string second = identity(snapshot);
  EXPECT_NE(second, first);
  change_a_weight(file, kUnsampled + 2);
  fs::last_write_time(file, downloaded + 3h);
  EXPECT_NE(identity(snapshot), second);

  change_a_weight(file);
  fs::last_write_time(file, downloaded);
  EXPECT_NE(identity(snapshot), first);
}

TEST_F(HubBlobs, HaveTheSameSampleOnAnyHost) {
  const fs::path snapshot = download("model");
  EXPECT_EQ(Checkpoint(snapshot).samples(), Checkpoint(model.path()).samples());
  change_a_weight(snapshot / "model.safetensors");
  EXPECT_NE(Checkpoint(snapshot).samples(), Checkpoint(model.path()).samples());
}

}  // namespace
}  // namespace farspan
