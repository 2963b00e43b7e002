// The GGUF container, its parts, and damaged files. tests/python has whole models and their keys.

#include <gtest/gtest.h>

#include <array>
#include <cstring>
#include <random>

#include "checkpoint/checkpoint.h"
#include "checkpoint/config.h"
#include "checkpoint/gguf/parts.h"
#include "core/error.h"
#include "core/integers.h"
#include "models/model.h"
#include "support/refuses.h"
#include "support/tiny_checkpoint.h"

namespace farspan {
namespace {

namespace fs = std::filesystem;

constexpr uint32_t kU32 = 4, kString = 8, kList = 9;  // types of values
constexpr uint32_t kF32 = 0, kQ8 = 8;                 // and of tensors

template <class... T>
std::string packed(T... values) {
  std::string bytes;
  (bytes.append(reinterpret_cast<const char*>(&values), sizeof(values)), ...);
  return bytes;
}

std::string counted(std::string_view string) { return packed(uint64_t{string.size()}).append(string); }

// A file in the making, true or not.
struct Draft {
  Draft& key(std::string_view name, const std::string& typed_value) {
    keys.push_back(counted(name) + typed_value);
    return *this;
  }
  Draft& number(std::string_view name, uint32_t value) { return key(name, packed(kU32, value)); }
  Draft& word(std::string_view name, std::string_view value) {
    return key(name, packed(kString) + counted(value));
  }
  // The fastest axis comes first.
  Draft& entry(std::string_view name, const std::vector<uint64_t>& extents, uint32_t type, uint64_t offset) {
    std::string& bytes = tensors.emplace_back(counted(name) + packed(static_cast<uint32_t>(extents.size())));
    for (const uint64_t extent : extents) bytes += packed(extent);
    bytes += packed(type, offset);
    return *this;
  }
  Draft& tensor(std::string_view name, const std::vector<uint64_t>& extents, uint32_t type = kF32) {
    data.resize(round_up(std::ssize(data), alignment));
    entry(name, extents, type, data.size());
    uint64_t values = 1;
    for (const uint64_t extent : extents) values *= extent;
    data.append(type == kF32 ? 4 * values : values / 32 * 34, static_cast<char>(0x30 + tensors.size()));
    return *this;
  }

  std::string header() const {
    std::string all = "GGUF";
    all += packed(version, uint64_t{tensors.size()}, uint64_t{keys.size()});
    for (const std::string& part : keys) all += part;
    for (const std::string& part : tensors) all += part;
    return all;
  }
  std::string bytes() const {
    std::string all = header();
    all.resize(round_up(std::ssize(all), alignment));
    return all + data;
  }

  uint32_t version = 3;
  int64_t alignment = 32;
  std::vector<std::string> keys{};
  std::vector<std::string> tensors{};
  std::string data{};
};

Draft with_llama_keys(Draft draft = {}) {
  return draft.word("general.architecture", "llama")
      .number("llama.block_count", 1)
      .number("llama.context_length", 64)
      .number("llama.embedding_length", 32)
      .number("llama.feed_forward_length", 32)
      .number("llama.attention.head_count", 2)
      .key("llama.attention.head_count_kv", packed(kList, kU32, uint64_t{1}, uint32_t{1}))
      .word("llama.rope.scaling.type", "yarn")
      .key("llama.rope.scaling.factor", packed(uint32_t{6}, 2.0F))
      .key("tokenizer.ggml.tokens",
           packed(kList, kString, uint64_t{2}) + counted("a") + counted("<|im_end|>"));
}

Draft llama(const Draft& start = {}) {
  Draft draft = with_llama_keys(start);
  draft.tensor("token_embd.weight", {32, 2}, kQ8).tensor("rope_freqs.weight", {8});
  for (const char* name : {"output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"})
    draft.tensor(text("{}.weight", name), {32});
  for (const char* name : {"attn_output", "ffn_gate", "ffn_up", "ffn_down"})
    draft.tensor(text("blk.0.{}.weight", name), {32, 32}, kQ8);
  return draft.tensor("blk.0.ffn_up.scale", {1})
      .tensor("blk.0.attn_qkv.bias", {64}, kQ8)
      .tensor("blk.0.attn_qkv.weight", {32, 64}, kQ8);
}

class GgufFiles : public testing::Test {
 protected:
  fs::path write(const std::string& bytes, const std::string& name = "model.gguf") const {
    folder.write(name, bytes);
    return folder.path() / name;
  }

  testing::AssertionResult is_damaged(const std::string& bytes, std::vector<std::string> words) const {
    words.emplace_back("model.gguf: ");
    return refuses<FileError>([&] { const GgufFile file(write(bytes)); }, words);
  }

  // The first of three has no tensor.
  fs::path write_part(uint32_t index, uint32_t claimed_index, uint32_t tensors = 2,
                      const std::string& tensor = "") const {
    Draft draft = index == 0 ? with_llama_keys() : Draft{};
    draft.number("split.no", claimed_index).number("split.count", 3).number("split.tensors.count", tensors);
    const std::string own = index == 1 ? "token_embd.weight" : "output.weight";
    if (index > 0) draft.tensor(tensor.empty() ? own : tensor, {32, 2});
    return write(draft.bytes(), text("m-0000{}-of-00003.gguf", index + 1));
  }

  ScratchFolder folder;
};

TEST_F(GgufFiles, HoldValuesOfEveryType) {
  using Item = GgufValue::Item;
  const std::vector<std::pair<std::string, Item>> cases{
      {packed(0U, uint8_t{255}), int64_t{255}},
      {packed(1U, int8_t{-1}), int64_t{-1}},
      {packed(2U, uint16_t{65535}), int64_t{65535}},
      {packed(3U, int16_t{-2}), int64_t{-2}},
      {packed(4U, ~0U), int64_t{4294967295}},
      {packed(5U, -3), int64_t{-3}},
      {packed(6U, 0.5F), 0.5F},
      {packed(7U, true), true},
      {packed(8U) + counted("\xff"), std::string_view("\xff")},
      {packed(10U, uint64_t{4}), int64_t{4}},
      {packed(10U, ~uint64_t{0}), ~uint64_t{0}},
      {packed(11U, int64_t{-5}), int64_t{-5}},
      {packed(12U, 0.1), 0.1}};
  for (const auto& [bytes, expected] : cases) {
    const std::string twice = packed(kList) + bytes.substr(0, 4) + packed(uint64_t{2}) + bytes.substr(4);
    const GgufFile file(write(Draft{.version = 2}.key("a", bytes).key("b", twice + bytes.substr(4)).bytes()));
    std::vector<Item> items;
    for (const auto& [key, value] : file.keys())
      value.for_each([&](const Item& item) { items.push_back(item); });
    EXPECT_EQ(items, std::vector(3, expected));
  }
}

TEST_F(GgufFiles, KeepTheirOwnAlignment) {
  const GgufFile file(write(
      Draft{.alignment = 256}.number("general.alignment", 256).tensor("a", {1}).tensor("b", {2, 3}).bytes()));
  EXPECT_EQ(file.tensors().at("b").extents, (std::vector<int64_t>{3, 2}));
  EXPECT_EQ(file.tensors().at("b").bytes, std::string(24, 0x32));
}

TEST_F(GgufFiles, ThatAreSomethingElseAreNamed) {
  EXPECT_TRUE(is_damaged("<!DOCTYPE html>\n", {"GGUF file", "'<!DOCTYPE html>\\x0a'"}));
  EXPECT_TRUE(is_damaged("version https://git-lfs.github.com/spec/v1", {"Git LFS"}));
  EXPECT_TRUE(is_damaged("tjgg", {"GGML's old format"}));
  EXPECT_TRUE(is_damaged(Draft{.version = 3 << 24}.bytes(), {"big-endian"}));
  EXPECT_TRUE(is_damaged(Draft{.version = 1}.bytes(), {"version 1"}));
  EXPECT_TRUE(is_damaged(Draft{.version = 4}.bytes(), {"version 4"}));
  const auto of_type = [](uint32_t type) { return Draft{}.entry("w", {256}, type, 0).bytes(); };
  EXPECT_TRUE(is_damaged(of_type(144), {"tensor w has type IQ4_KS", "ik_llama.cpp"}));
  EXPECT_TRUE(is_damaged(of_type(31), {"Q4_0_4_4", "withdrawn"}));
  EXPECT_TRUE(is_damaged(of_type(15), {"Q8_K", "activations"}));
  EXPECT_TRUE(is_damaged(of_type(77), {"type 77", "unknown"}));
}

TEST_F(GgufFiles, ThatAreCutAnywhereSaySo) {
  const std::string whole = Draft{}.word("a", "b").number("c", 1).tensor("d", {2}).tensor("e", {3}).bytes();
  for (size_t size = 0; size < whole.size(); ++size)
    EXPECT_TRUE(is_damaged(whole.substr(0, size), {"cut off"})) << size;
}

TEST_F(GgufFiles, HaveLimits) {
  constexpr uint64_t kHuge = ~uint64_t{0};
  const std::string start = Draft{}.header().substr(0, 8);
  EXPECT_TRUE(is_damaged(start + packed(kHuge, uint64_t{0}), {"tensors, over the limit of 65536"}));
  EXPECT_TRUE(is_damaged(start + packed(uint64_t{0}, kHuge), {"keys, over the limit of 65536"}));
  EXPECT_TRUE(is_damaged(Draft{}.number(std::string(1025, 'a'), 1).bytes(), {"key 1 of 1", "limit of 1024"}));
  EXPECT_TRUE(is_damaged(Draft{}.key("a", packed(kString, kHuge)).bytes(), {"key a", "limit of 268435456"}));
  EXPECT_TRUE(
      is_damaged(Draft{}.key("a", packed(kList, kU32, kHuge)).bytes(), {"items", "limit of 16777216"}));
  const Draft two_lists =
      Draft{}.key("a", packed(kList, kU32, uint64_t{1}, 0)).key("b", packed(kList, kU32, kMaxGgufItems));
  EXPECT_TRUE(is_damaged(two_lists.bytes(), {"key b", "all lists"}));
  EXPECT_TRUE(is_damaged(Draft{}.entry("w", {1, 1, 1, 1, 1}, kF32, 0).bytes(), {"5 axes", "limit of 4"}));
  EXPECT_TRUE(is_damaged(Draft{}.entry("w", {1ULL << 32, 1ULL << 32}, kF32, 0).bytes(), {"more values"}));
  EXPECT_TRUE(is_damaged(Draft{}.entry("w", {1}, kF32, kHuge).bytes(), {"tensor w", "limit"}));
}

TEST_F(GgufFiles, MustAgreeWithThemselves) {
  EXPECT_TRUE(is_damaged(Draft{}.number("a", 1).number("a", 1).bytes(), {"key a is there twice"}));
  EXPECT_TRUE(is_damaged(Draft{}.tensor("w", {1}).tensor("w", {1}).bytes(), {"tensor w is there twice"}));
  EXPECT_TRUE(is_damaged(Draft{}.key("a", packed(kList, kList)).bytes(), {"list of lists"}));
  EXPECT_TRUE(is_damaged(Draft{}.key("a\n", packed(13U)).bytes(), {"key a\\x0a has the unknown type 13"}));
  EXPECT_TRUE(is_damaged(Draft{}.number("general.alignment", 24).bytes(), {"power of two", "24"}));
  EXPECT_TRUE(is_damaged(Draft{}.word("general.alignment", "32").bytes(), {"must be an integer"}));
  EXPECT_TRUE(is_damaged(Draft{}.entry("w", {4, 0}, kF32, 0).bytes(), {"empty axis"}));
  EXPECT_TRUE(is_damaged(Draft{}.entry("w", {48}, kQ8, 0).bytes(), {"rows of 48", "Q8_0 has 32"}));
  for (const uint64_t offset : {32, 68, 96}) {
    EXPECT_TRUE(is_damaged(Draft{}.tensor("v", {16}).entry("w", {1}, kF32, offset).bytes(),
                           {text("tensor w has the offset {}", offset), "end at 64"}));
  }
}

TEST_F(GgufFiles, InPartsOpenFromAnyAndNameWhatIsWrong) {
  const fs::path last = write_part(2, 2);
  const auto open = [&] { return Checkpoint(last).parameters(); };
  EXPECT_TRUE(refuses<FileError>(open, {"m-00001-of-00003.gguf: part 1 of 3 is missing"}));
  write_part(0, 0);
  EXPECT_TRUE(refuses<FileError>(open, {"m-00002-of-00003.gguf: part 2 of 3 is missing"}));
  write_part(1, 2);
  EXPECT_TRUE(refuses<FileError>(open, {"m-00002-of-00003.gguf", "says part 3 of 3"}));
  write_part(1, 1, 5);
  EXPECT_TRUE(refuses<FileError>(open, {"m-00002-of-00003.gguf", "another model"}));
  write_part(1, 1, 2, "output.weight");
  EXPECT_TRUE(refuses<FileError>(open, {"output.weight is in an earlier part"}));
  for (uint32_t index = 0; index < 3; ++index) write_part(index, index, 5);
  EXPECT_TRUE(refuses<FileError>(open, {"hold 2 tensors", "is 5"}));
  for (uint32_t index = 0; index < 3; ++index) write_part(index, index);
  EXPECT_EQ(open(), 128);
  EXPECT_EQ(Checkpoint(folder.path()).identity(), Checkpoint(last).identity());
  EXPECT_EQ(Checkpoint(last).samples().size(), 3U);

  fs::create_symlink(last.filename(), folder.path() / "link");
  EXPECT_EQ(Checkpoint(folder.path() / "link").parameters(), 128);
  fs::copy(last, folder.path() / "copy");
  EXPECT_TRUE(refuses<FileError>([&] { Checkpoint(folder.path() / "copy").parameters(); },
                                 {"part 3 of 3", "must end in -00003-of-00003.gguf"}));
}

TEST_F(GgufFiles, AreFoundInAFolderByTheirMagic) {
  const fs::path blob = write(llama().bytes(), "sha256-0123");
  write("# A model", "README.md");
  write(Draft{}.word("general.architecture", "clip").bytes(), "mmproj.gguf");
  write(Draft{}.word("general.type", "imatrix").bytes(), "imatrix.gguf");
  write(llama().bytes(), "dflash-model.gguf");
  EXPECT_EQ(find_gguf(folder.path()), blob);
  write(llama().bytes(), "other.gguf");
  const auto open = [&] { return Checkpoint(folder.path()).parameters(); };
  EXPECT_TRUE(refuses<FileError>(open, {"2 GGUF models", "other.gguf, sha256-0123"}));
  write("{}", "config.json");
  EXPECT_FALSE(Config::load(folder.path()).is_of_gguf());
  EXPECT_TRUE(refuses<FileError>(open, {"2 GGUF models"}));
  fs::remove(blob);
  write(safetensors_bytes("{}", ""), "model.safetensors");
  EXPECT_TRUE(find_gguf(folder.path()).empty());
}

TEST_F(GgufFiles, InTheHubsCacheAreKnownByTheirHash) {
  const auto identity = [&](const std::string& hub, char digit) {
    const fs::path blob = write(llama().bytes(), text("{}/blobs/{}", hub, std::string(64, digit)));
    fs::create_symlink(blob, folder.path() / hub / "model.gguf");
    return Checkpoint(folder.path() / hub / "model.gguf").identity();
  };
  const std::string first = identity("first", 'a');
  EXPECT_EQ(identity("moved", 'a'), first);
  EXPECT_NE(identity("other", 'b'), first);
}

TEST_F(GgufFiles, GiveEachExpertAsAViewOfItsOwnBytes) {
  Draft draft;
  draft.word("general.architecture", "qwen3moe").number("qwen3moe.block_count", 1);
  draft.number("qwen3moe.embedding_length", 32).number("qwen3moe.attention.head_count", 2);
  draft.tensor("token_embd.weight", {32, 2}).tensor("blk.0.ffn_gate_up_exps.weight", {32, 8, 3}, kQ8);
  const Checkpoint checkpoint(write(draft.bytes()));
  const auto name = [](int expert, const char* part) {
    return text("model.layers.0.mlp.experts.{}.{}_proj.weight", expert, part);
  };
  const Weight first = checkpoint.matrix(name(0, "gate")).value();
  const Weight last = checkpoint.matrix(name(2, "up")).value();
  EXPECT_EQ(last.codes.address() - first.codes.address(), (2 * 8 + 4) * 34);
  EXPECT_EQ(last.bytes(), 4 * 34);
  EXPECT_FALSE(checkpoint.contains(name(3, "up")));
}

// Opens a model as the engine does, and reads all of its attention's first matrix.
void open_and_read(const fs::path& path) {
  const Config config = Config::load(path);
  const Checkpoint checkpoint(path);
  describe_model(config, &checkpoint);
  const std::optional<Weight> queries = checkpoint.matrix("model.layers.0.self_attn.q_proj.weight");
  std::vector<float> row(queries.value().inputs());
  for (int64_t output = 0; output < queries->outputs(); ++output)
    queries->read(output, 0, queries->inputs(), row.data());
}

TEST_F(GgufFiles, WithRandomDamageOpenOrAreRefusedInOneLine) {
  const Draft sound = llama();
  open_and_read(write(sound.bytes()));
  constexpr std::array<uint64_t, 8> kEdges{0, 1, 2, 9, 64, 1ULL << 31, 1ULL << 63, ~0ULL};
  std::mt19937 random(0);
  int opened = 0;
  constexpr int kTrials = 3000;
  for (int trial = 0; trial < kTrials; ++trial) {
    Draft draft = sound;
    std::vector<std::string>& parts = trial % 2 == 0 ? draft.keys : draft.tensors;
    std::string& part = parts[random() % parts.size()];
    // Damage within a name says little, so half of it goes to the numbers at the end.
    const size_t at = part.size() - 1 - random() % (trial % 4 < 2 ? part.size() : 12);
    switch (random() % 5) {
      case 0:
        part[at] = static_cast<char>(part[at] ^ (1 << random() % 8));
        break;
      case 1:
        part[at] = static_cast<char>(random());
        break;
      case 2:
        std::memcpy(&part[at], &kEdges[random() % kEdges.size()], std::min<size_t>(8, part.size() - at));
        break;
      case 3:
        part.erase(at, 1 + random() % 8);
        break;
      default:
        parts.erase(parts.begin() + static_cast<int64_t>(random() % parts.size()));
    }
    std::string message;
    try {
      open_and_read(write(draft.bytes()));
      ++opened;
    } catch (const FileError& error) {
      message = error.what();
    } catch (const std::invalid_argument& error) {
      message = error.what();
    }
    ASSERT_EQ(message.find('\n'), std::string::npos) << message;
  }
  EXPECT_GT(opened, kTrials / 50);
  EXPECT_LT(opened, kTrials / 2);
}

}  // namespace
}  // namespace farspan
