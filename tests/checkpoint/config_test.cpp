#include "checkpoint/config.h"

#include <gtest/gtest.h>

#include "core/error.h"
#include "support/refuses.h"
#include "support/tiny_checkpoint.h"

namespace farspan {
namespace {

TEST(ConfigFile, ReadsTheSameAsWindowsSavesIt) {
  const ScratchFolder folder;
  folder.write("config.json",
               "\xEF\xBB\xBF{\r\n  \"width\": 4096.0,\r\n  \"name\": \"caf\xC3\xA9\"\r\n}\r\n");
  const Config config = Config::load(folder.path());
  EXPECT_EQ(config.size("width"), 4096);
  EXPECT_EQ(config["name"].string(), "caf\xC3\xA9");
}

TEST(ConfigFile, IsNamedIfMissingOrDamaged) {
  const ScratchFolder folder;
  const auto load = [&] { Config::load(folder.path()); };
  EXPECT_TRUE(refuses<FileError>([&] { Config::load(folder.path() / "absent"); }, {"absent", "folder"}));
  EXPECT_TRUE(refuses<FileError>(load, {"config.json", "missing"}));
  for (const char* contents : {"", "{\"a\": 1", "{\"a\": 1,}", "{\"a\": NaN}", "{\"a\": 1e999}", "{} {}"}) {
    folder.write("config.json", contents);
    EXPECT_TRUE(refuses<FileError>(load, {"config.json", "not valid JSON"})) << contents;
  }
  folder.write("config.json", "[1]");
  EXPECT_TRUE(refuses<FileError>(load, {"config.json", "JSON object"}));
  std::filesystem::resize_file(folder.path() / "config.json", kMaxJsonBytes + 1);
  EXPECT_TRUE(refuses<FileError>(load, {"config.json", "limit of 100000000"}));
}

TEST(ConfigFile, MayNestUpToTheLimit) {
  const auto nested = [](size_t depth) {
    return "{\"a\":" + std::string(depth - 1, '[') + std::string(depth - 1, ']') + "}";
  };
  EXPECT_TRUE(Config::parse(nested(kMaxJsonDepth))["a"].is_list());
  EXPECT_TRUE(refuses([&] { Config::parse(nested(kMaxJsonDepth + 1)); }, {"config.json", "64 levels"}));
  EXPECT_TRUE(refuses([&] { Config::parse("{}", nested(100'000)); }, {"hf_overrides", "64 levels"}));

  const std::string brackets(100, '[');
  EXPECT_EQ(Config::parse("{\"a\": \"\\\"" + brackets + "\"}")["a"].string(), "\"" + brackets);
}

TEST(ConfigValues, OfTheWrongKindAreNamedWithTheirSource) {
  for (const char* value : {"0", "-1", "1.5", "16777217", "1e+300", "\"8\"", "true", "null", "[8]"}) {
    const std::string json = text(R"({{"width": {}}})", value);
    EXPECT_TRUE(refuses([&] { Config::parse(json).size("width"); }, {"config.json: width must be", value}));
    EXPECT_TRUE(refuses([&] { Config::parse("{}", json).size("width"); }, {"hf_overrides: width", value}));
  }
  EXPECT_TRUE(refuses([] { Config::parse("{}").size("width"); }, {"width", "missing"}));
  EXPECT_EQ(Config::parse(R"({"width": null})").size_or("width", 3), 3);
}

TEST(ConfigValues, YieldToAnOverrideInAnySpelling) {
  const auto read = [](const char* overrides) {
    return Config::parse(R"({"old": 1, "new": {"value": 2}})", overrides).any_of({"new.value", "old"});
  };
  EXPECT_EQ(read("").number(), 2);
  EXPECT_EQ(read(R"({"new": {"other": 3}})").number(), 2);
  EXPECT_EQ(read(R"({"new": {"value": 3}})").number(), 3);
  EXPECT_EQ(read(R"({"old": 4})").number(), 4);
  EXPECT_FALSE(read(R"({"old": null})"));
}

TEST(EndOfText, ComesFromTheGenerationConfigFirst) {
  const ScratchFolder folder;
  const auto read = [&] { return read_eos_tokens(folder.path(), Config::parse(R"({"eos_token_id": 2})")); };
  EXPECT_TRUE(read_eos_tokens(folder.path(), Config::parse("{}")).empty());
  EXPECT_EQ(read(), std::vector{2});
  folder.write("generation_config.json", R"({"eos_token_id": null})");
  EXPECT_EQ(read(), std::vector{2});
  folder.write("generation_config.json", R"({"eos_token_id": [2, 7]})");
  EXPECT_EQ(read(), (std::vector{2, 7}));
  EXPECT_EQ(read_eos_tokens(folder.path(), Config::parse("{}", R"({"eos_token_id": 5})")), std::vector{5});
  folder.write("generation_config.json", R"({"eos_token_id": -1})");
  EXPECT_TRUE(read().empty());
  folder.write("generation_config.json", R"({"eos_token_id": [2, "</s>"]})");
  EXPECT_TRUE(refuses(read, {"generation_config.json", "eos_token_id[1]"}));
  folder.write("generation_config.json", "{");
  EXPECT_TRUE(refuses<FileError>(read, {"generation_config.json", "not valid JSON"}));
}

}  // namespace
}  // namespace farspan
