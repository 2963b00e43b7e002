#include "checkpoint/checkpoint.h"

#include <gtest/gtest.h>
#include <sys/stat.h>

#include <cstring>
#include <random>

#include "checkpoint/json.h"
#include "checkpoint/safetensors.h"
#include "core/error.h"
#include "support/refuses.h"
#include "support/tiny_checkpoint.h"

namespace farspan {
namespace {

constexpr const char* kIndex = "model.safetensors.index.json";
constexpr const char* kLfsPointer =
    "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n";

std::string entry(std::string_view name, std::string_view dtype, std::string_view shape, int64_t begin,
                  int64_t end) {
  return text(R"("{}":{{"dtype":"{}","shape":{},"data_offsets":[{},{}]}})", name, dtype, shape, begin, end);
}

std::string file_of(const std::string& entries, std::string_view data) {
  return safetensors_bytes("{" + entries + "}", data);
}

std::string_view bytes_of(const Tensor& tensor) {
  return {static_cast<const char*>(tensor.data), static_cast<size_t>(tensor.bytes())};
}

class CheckpointFiles : public testing::Test {
 protected:
  Checkpoint open(const std::string& contents) const {
    folder.write("model.safetensors", contents);
    return Checkpoint(folder.path());
  }

  testing::AssertionResult is_damaged(const std::string& contents, std::vector<std::string> words) const {
    words.emplace_back("model.safetensors");
    return refuses<FileError>([&] { open(contents); }, words);
  }

  // Tensor a is in 1.safetensors, and b in 2.safetensors, which is left to the test.
  void write_first_shard() const {
    folder.write(kIndex, R"({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}})");
    folder.write("1.safetensors", file_of(entry("a", "F32", "[1]", 0, 4), "abcd"));
  }

  const ScratchFolder folder;
  const std::string sound =
      file_of(R"("__metadata__":{"format":"pt"},)" + entry("a", "BF16", "[2,1]", 5, 9) + "," +
                  entry("b", "F32", "[1]", 1, 5) + "," + entry("c", "U8", "[1]", 0, 1) + "," +
                  entry("d", "F16", "[0,7]", 9, 9),
              "012345678");
};

TEST_F(CheckpointFiles, GiveTheirTensorsInAnyOrderAndAtAnyAlignment) {
  const Checkpoint checkpoint = open(sound);
  EXPECT_EQ(checkpoint.parameters(), 4);
  EXPECT_FALSE(checkpoint.contains("__metadata__"));
  EXPECT_EQ(checkpoint.tensor("a").dtype, DType::bf16);
  EXPECT_EQ(checkpoint.tensor("a").shape.str(), Shape({2, 1}).str());
  EXPECT_EQ(bytes_of(checkpoint.tensor("a")), "5678");
  EXPECT_EQ(bytes_of(checkpoint.tensor("b")), "1234");
  EXPECT_EQ(checkpoint.tensor("d").bytes(), 0);
  checkpoint.release(checkpoint.tensor("a"));
  EXPECT_EQ(bytes_of(checkpoint.tensor("a")), "5678");
  EXPECT_TRUE(refuses([&] { checkpoint.tensor("e"); }, {"tensor e is missing"}));
}

TEST_F(CheckpointFiles, MayHoldUnusableTensorsThatNobodyAsksFor) {
  const Checkpoint checkpoint = open(
      file_of(entry("a", "F64", "[1]", 0, 8) + "," + entry("b", "U8", "[1,1,1,1,1,1]", 8, 9), "012345678"));
  EXPECT_TRUE(refuses([&] { checkpoint.tensor("a"); }, {"tensor a", "F64"}));
  EXPECT_TRUE(refuses([&] { checkpoint.tensor("b"); }, {"tensor b", "6 axes"}));
}

// The file is sparse. To read it whole would take minutes.
TEST_F(CheckpointFiles, OpenAt160GigabytesWithoutBeingRead) {
  constexpr int64_t kBytes = 160'000'000'000;
  const std::string start = file_of(entry("a", "BF16", "[400000,200000]", 0, kBytes), "");
  folder.write("model.safetensors", start);
  std::filesystem::resize_file(folder.path() / "model.safetensors", start.size() + kBytes);
  const Checkpoint checkpoint(folder.path());
  EXPECT_EQ(checkpoint.parameters(), kBytes / 2);
  EXPECT_EQ(*checkpoint.tensor("a").address(399999, 199999), std::byte{0});
}

TEST_F(CheckpointFiles, AreRefusedWhereverTheyAreCutOff) {
  for (size_t length = 0; length < sound.size(); ++length) {
    EXPECT_TRUE(is_damaged(sound.substr(0, length), {"cut off"})) << length;
  }
}

TEST_F(CheckpointFiles, AreRefusedIfTheHeaderLies) {
  const auto with = [](const std::string& entries) { return file_of(entries, "01234567"); };
  EXPECT_TRUE(is_damaged(with(entry("a", "F32", "[3]", 0, 8)), {"a.shape", "8 bytes"}));
  EXPECT_TRUE(is_damaged(with(entry("a", "F4", "[65]", 0, 8)), {"a.shape", "8 bytes"}));
  EXPECT_TRUE(is_damaged(with(entry("a", "F32", "[-1,-2]", 0, 8)), {"a.shape[0]", "-1"}));
  EXPECT_TRUE(is_damaged(with(entry("a", "F32", "[2.5]", 0, 8)), {"a.shape[0]", "2.5"}));
  EXPECT_TRUE(is_damaged(with(entry("a", "F32", "[4294967296,4294967296,2]", 0, 8)), {"a.shape", "so many"}));
  EXPECT_TRUE(is_damaged(with(entry("a", "F32", "null", 0, 8)), {"a.shape", "a list"}));
  EXPECT_TRUE(is_damaged(with(entry("a", "F32", "[2]", 8, 0)), {"a.data_offsets[1]"}));
  EXPECT_TRUE(is_damaged(with(entry("a", "F32", "[2]", -8, 0)), {"a.data_offsets[0]"}));
  EXPECT_TRUE(is_damaged(with(entry("a", "F32", "[2]", 4, 12)), {"byte 12"}));
  EXPECT_TRUE(is_damaged(with(entry("a", "F32", "[1]", 4, 8)), {"gap of 4 bytes before a"}));
  EXPECT_TRUE(is_damaged(with(entry("a", "F32", "[1]", 0, 4)), {"cover 4 bytes", "has 8"}));
  EXPECT_TRUE(is_damaged(with(entry("a", "F32", "[2]", 0, 8) + "," + entry("b", "F32", "[1]", 4, 8)),
                         {"a and b overlap"}));
  EXPECT_TRUE(
      is_damaged(with(entry("a", "F32", "[1]", 0, 4) + "," + entry("a", "F32", "[1]", 4, 8)), {"gap"}));
  EXPECT_TRUE(is_damaged(with(R"("a":{"shape":[2],"data_offsets":[0,8]})"), {"a.dtype", "missing"}));
  EXPECT_TRUE(is_damaged(with(R"("a":{"dtype":"F32","shape":[2]})"), {"a.data_offsets", "missing"}));
  EXPECT_TRUE(is_damaged(with(R"("a":7)"), {"a must be an object"}));
  EXPECT_TRUE(is_damaged(safetensors_bytes("[]", ""), {"JSON object"}));
  EXPECT_TRUE(is_damaged(safetensors_bytes("{\"\xFF\":1}", ""), {"not valid JSON"}));
}

TEST_F(CheckpointFiles, HaveLimitsOnTheHeader) {
  const auto claiming = [&](uint64_t length) {
    std::string file = sound;
    std::memcpy(file.data(), &length, sizeof(length));
    return file;
  };
  EXPECT_TRUE(is_damaged(claiming(kMaxJsonBytes), {"cut off"}));
  EXPECT_TRUE(is_damaged(claiming(kMaxJsonBytes + 1), {"limit of 100000000"}));
  EXPECT_TRUE(is_damaged(claiming(~uint64_t{0}), {"limit of 100000000"}));
  EXPECT_TRUE(is_damaged(file_of("\"a\":" + std::string(1'000'000, '['), ""), {"limit of 64 levels"}));
}

TEST_F(CheckpointFiles, WithAnyBytesChangedAreRefusedOrStayWithinTheFile) {
  constexpr std::string_view kLikely = "0123456789-[]{},:\"e\\";
  std::mt19937 random(1);
  int opened = 0;
  for (int trial = 0; trial < 1000; ++trial) {
    std::string file = sound;
    for (int i = 0; i <= trial % 2; ++i) {
      const size_t place = random() % file.size();
      file[place] = trial % 5 == 0 ? static_cast<char>(random()) : kLikely[random() % kLikely.size()];
    }
    folder.write("model.safetensors", file);
    try {
      const SafetensorsFile read(folder.path() / "model.safetensors");
      const std::string_view whole = read.mapping().bytes();
      for (const auto& [name, tensor] : read.tensors()) {
        const int64_t bytes = tensor.dtype ? tensor.elements * size_of(*tensor.dtype) : 0;
        EXPECT_TRUE(tensor.bytes.data() >= whole.data() && tensor.bytes.data() + bytes <= whole.end())
            << file;
      }
      ++opened;
    } catch (const FileError& error) {
      EXPECT_TRUE(std::string_view(error.what()).starts_with(folder.path().string())) << error.what();
    }
  }
  EXPECT_GT(opened, 10);
  EXPECT_LT(opened, 500);
}

TEST_F(CheckpointFiles, ThatAreSomethingElseAreNamed) {
  const auto reopen = [&] { return Checkpoint(folder.path()).parameters(); };
  folder.write("pytorch_model.bin", "PK");
  EXPECT_TRUE(refuses<FileError>(reopen, {"model.safetensors", kIndex, ".bin"}));
  EXPECT_TRUE(is_damaged(kLfsPointer, {"Git LFS pointer", "git lfs pull"}));
  EXPECT_TRUE(is_damaged("<!DOCTYPE html><title>403</title>", {"not a safetensors file"}));

  const std::filesystem::path path = folder.path() / "model.safetensors";
  std::filesystem::remove(path);
  std::filesystem::create_symlink("nowhere", path);
  EXPECT_TRUE(refuses<FileError>(reopen, {"model.safetensors: the file is missing"}));
  std::filesystem::remove(path);
  ASSERT_EQ(mkfifo(path.c_str(), 0600), 0);  // to open it would wait for a writer
  EXPECT_TRUE(refuses<FileError>(reopen, {"not a regular file"}));
}

TEST_F(CheckpointFiles, InShardsOpenOnlyWhenNeeded) {
  write_first_shard();
  const Checkpoint checkpoint(folder.path());
  EXPECT_TRUE(checkpoint.contains("b"));
  EXPECT_EQ(bytes_of(checkpoint.tensor("a")), "abcd");
  EXPECT_TRUE(refuses<FileError>([&] { checkpoint.parameters(); }, {"2.safetensors", "missing"}));

  const auto second = [&] { return checkpoint.tensor("b"); };
  EXPECT_TRUE(refuses<FileError>(second, {"2.safetensors", "missing"}));
  folder.write("2.safetensors", kLfsPointer);
  EXPECT_TRUE(refuses<FileError>(second, {"2.safetensors", "Git LFS"}));
  folder.write("2.safetensors", file_of(entry("b", "F16", "[2]", 0, 4), "efgh"));
  EXPECT_EQ(bytes_of(second()), "efgh");
  EXPECT_EQ(checkpoint.parameters(), 3);
}

TEST_F(CheckpointFiles, InShardsMustAgreeWithTheirIndex) {
  write_first_shard();
  folder.write("2.safetensors", file_of(entry("c", "F16", "[2]", 0, 4), "efgh"));
  const auto second = [&] { Checkpoint(folder.path()).tensor("b"); };
  EXPECT_TRUE(refuses<FileError>(second, {"2.safetensors", "tensor b is missing", kIndex}));

  for (const char* name : {R"("../2.safetensors")", R"("/2.safetensors")", R"("")", R"("2\u0000")", "2"}) {
    folder.write(kIndex, text(R"({{"weight_map": {{"b": {}}}}})", name));
    EXPECT_TRUE(refuses<FileError>(second, {kIndex, "weight_map.b must be"})) << name;
  }
  folder.write(kIndex, "{}");
  EXPECT_TRUE(refuses<FileError>(second, {kIndex, "weight_map", "missing"}));
}

}  // namespace
}  // namespace farspan
