// From C++, and so under the sanitizers. tests/python plants the faults.

#include <fstream>

#include "engine/harness.h"
#include "farspan/trace.h"
#include "inspect/diff.h"
#include "inspect/raw_check.h"
#include "inspect/replay.h"

namespace farspan {
namespace {

std::string first_divergence(const Report& report) {
  for (const Finding& finding : report.findings) {
    if (finding.parts_at) return finding.tap;
  }
  return "none";
}

void trace_to(const std::filesystem::path& path, const TinyCheckpoint& model, const ReplayOptions& options,
              int64_t tokens) {
  ASSERT_TRUE(replay(model.path(), {.dtype = "float32", .threads = 1}, options, tiny_tokens(tokens), path,
                     [](int64_t) {}, {}));
}

TEST(Inspect, AnEnginesTraceEqualsAReplay) {
  const TinyCheckpoint model(Family::deepseek_v4);
  const ScratchFolder scratch;
  Engine engine(model.path(), {.dtype = "float32", .threads = 1, .max_num_batched_tokens = 7});
  Trace trace(engine, scratch.path() / "engine");
  engine.logits(tiny_tokens(30), 2);
  trace.close();
  trace_to(scratch.path() / "replay", model, {.decode = 5}, 30);
  const Report report = diff(scratch.path() / "engine", scratch.path() / "replay", {});
  EXPECT_EQ(report.findings.back().tap, "logits");
  for (const Finding& finding : report.findings) EXPECT_EQ(finding.difference.worst, 0) << finding.tap;
}

TEST(Inspect, ATraceThatIsNotClosedLeavesTheOldFile) {
  const TinyCheckpoint model;
  const ScratchFolder scratch;
  trace_to(scratch.path() / "trace", model, {}, 2);
  const uintmax_t old_size = std::filesystem::file_size(scratch.path() / "trace");
  Engine engine(model.path(), {.threads = 1});
  {
    const Trace trace(engine, scratch.path() / "trace");
    engine.logits(tiny_tokens(3));
  }
  EXPECT_EQ(std::filesystem::file_size(scratch.path() / "trace"), old_size);
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(scratch.path()), {}), 1);
}

TEST(Inspect, OnlyEarlierOutputIsReplaced) {
  const TinyCheckpoint model;
  const ScratchFolder scratch;
  scratch.write("notes", "mine");
  Engine engine(model.path(), {.threads = 1});
  EXPECT_THROW(Trace(engine, scratch.path() / "notes"), FileError);
  for (const int64_t tokens : {2, 3}) trace_to(scratch.path(), model, {.raw = true}, tokens);
  scratch.write("q_roped.bin", "a port's");
  EXPECT_THROW(trace_to(scratch.path(), model, {.raw = true}, 2), FileError);
}

TEST(Inspect, EachStageOfARawFolderIsBlamedForItsOwnDamage) {
  const TinyCheckpoint model;
  const ScratchFolder scratch;
  const std::filesystem::path sound = scratch.path() / "sound";
  trace_to(sound, model, {.layers = {1}, .raw = true}, 5);
  EXPECT_EQ(first_divergence(check_raw(sound, {})), "none");
  for (const std::string stage : {"x_normed", "q_normed", "sin", "k_roped", "attn_out", "final_out"}) {
    const std::filesystem::path damaged = scratch.path() / stage;
    std::filesystem::copy(sound, damaged);
    std::fstream(damaged / (stage + ".bin")).seekp(70).write("\xC0\x7F", 2);  // a NaN
    EXPECT_EQ(first_divergence(check_raw(damaged, {})), "layers.1." + stage);
    EXPECT_EQ(first_divergence(diff(sound, damaged, {})), "layers.1." + stage);
  }
}

}  // namespace
}  // namespace farspan
