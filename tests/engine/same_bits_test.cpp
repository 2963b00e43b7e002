// The same-bits rule: a request's logits do not depend on how it was run, and change only with the version.

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <map>

#include "core/error.h"
#include "engine/harness.h"
#include "farspan/system.h"
#include "ops/attention.h"

namespace farspan {
namespace {

// Three segments, so that the order of folding them matters.
constexpr int64_t kLength = 2 * kSegmentKeys + 37;

struct Variant {
  const char* name;
  int64_t experts;
  const char* dtype;
};

void PrintTo(const Variant& variant, std::ostream* out) { *out << variant.name; }

class SameBits : public testing::TestWithParam<Variant> {
 protected:
  Engine open(EngineOptions options = {}) const {
    options.dtype = GetParam().dtype;
    options.threads = options.threads.value_or(1);
    return Engine(checkpoint.path(), options);
  }

  // Of `tokens`, in one step on one thread.
  const std::vector<float>& expected() const {
    static std::map<std::string, std::vector<float>> known;
    std::vector<float>& logits = known[GetParam().name];
    if (logits.empty()) logits = open({.max_num_batched_tokens = kLength}).logits(tokens);
    return logits;
  }

  // Compares the last rows of the logits of the first `length` tokens.
  testing::AssertionResult is_expected(const std::vector<float>& logits, int64_t length = kLength) const {
    if (logits.empty()) return testing::AssertionFailure() << "no logits";
    const size_t start = length * kTinyVocabulary - logits.size();
    const std::vector<float>& all = expected();
    for (size_t i = 0; i < logits.size(); ++i) {
      if (logits[i] == all[start + i]) continue;
      return testing::AssertionFailure()
             << text("{} for {} at position {}", logits[i], all[start + i], (start + i) / kTinyVocabulary);
    }
    return testing::AssertionSuccess();
  }

  const TinyCheckpoint checkpoint{{.experts = GetParam().experts}};
  const Tokens tokens = tiny_tokens(kLength);
};

TEST_P(SameBits, WhateverTheThreadsChunksAndPages) {
  EXPECT_TRUE(is_expected(open({.threads = 3, .kvcache_block_size = 4096}).logits(tokens)));
  EXPECT_TRUE(is_expected(
      open({.threads = 2, .max_num_batched_tokens = 67, .kvcache_block_size = 16}).logits(tokens)));
}

TEST_P(SameBits, InPrefillAndInDecode) {
  Engine engine = open({.threads = 2, .max_num_batched_tokens = 1});
  EXPECT_TRUE(is_expected(engine.logits(tokens)));
  EXPECT_EQ(engine.stats().steps, kLength);
}

TEST_P(SameBits, AfterAPrefixHit) {
  for (const int64_t page : {32, 1024}) {
    Engine engine = open({.kvcache_block_size = page});
    Tokens other = tiny_tokens(kSegmentKeys + 300);
    other.insert(other.end(), 200, 7);
    engine.logits(other, 1);
    EXPECT_TRUE(is_expected(engine.logits(tokens, 700))) << page;
    EXPECT_EQ(engine.stats().cached_tokens, kSegmentKeys + (page == 32 ? 288 : 256));
  }
}

TEST_P(SameBits, InAnyCompany) {
  Engine engine = open({.max_num_batched_tokens = 300});
  for (uint32_t seed = 1; seed <= 6; ++seed) engine.submit(tiny_tokens(seed * 60, seed), sampled(seed, 12));
  EXPECT_TRUE(is_expected(engine.logits(tokens)));
  EXPECT_GT(engine.stats().generated_tokens, 6);
}

TEST_P(SameBits, AfterPreemption) {
  const Tokens prompt = tiny_tokens(kSegmentKeys - 10);
  const Completion cold = open().generate(prompt, sampled(1, 40));
  for (const bool reuse : {true, false}) {
    EngineOptions options{.kvcache_block_size = 16, .enable_prefix_caching = reuse};
    options.kv_memory = open(options).info().kv_bytes_per_token * (kSegmentKeys + 64);
    Engine engine = open(options);
    const auto both = run_together(engine, {{tiny_tokens(20, 1), sampled(2, 40)}, {prompt, sampled(1, 40)}});
    EXPECT_GT(engine.stats().preemptions, 0);
    EXPECT_TRUE(same(both[1], cold));
  }
}

INSTANTIATE_TEST_SUITE_P(Models, SameBits,
                         testing::Values(Variant{"dense", 0, "auto"}, Variant{"experts", 6, "auto"},
                                         Variant{"float32", 6, "float32"}),
                         testing::PrintToStringParamName());

// Sets FARSPAN_ISA while it lives.
class ForcedInstructionSet {
 public:
  explicit ForcedInstructionSet(const std::string& name) {
    if (const char* before = std::getenv("FARSPAN_ISA")) before_ = before;
    setenv("FARSPAN_ISA", name.c_str(), 1);
  }
  ~ForcedInstructionSet() { setenv("FARSPAN_ISA", before_.c_str(), 1); }

 private:
  std::string before_;
};

TEST(InstructionSets, AgreeWithTheReference) {
  const TinyCheckpoint checkpoint;
  const auto logits_on = [&](const std::string& name, const char* dtype) {
    const ForcedInstructionSet forced(name);
    Engine engine(checkpoint.path(), {.dtype = dtype});
    EXPECT_TRUE(engine.stats().kernels.at("linear").starts_with(name));
    return engine.logits(tiny_tokens(70));
  };
  const std::vector<float> reference = logits_on("reference", "float32");
  for (const std::string& name : system_info().instruction_sets) {
    for (const auto& [dtype, tolerance] : {std::pair{"float32", 1e-5}, {"auto", 2e-3}}) {
      const std::vector<float> logits = logits_on(name, dtype);
      double error = 0;
      double size = 0;
      for (size_t i = 0; i < logits.size(); ++i) {
        error += (logits[i] - reference[i]) * (logits[i] - reference[i]);
        size += reference[i] * reference[i];
      }
      EXPECT_LT(error, tolerance * tolerance * size) << name << ", " << dtype;
    }
  }
}

TEST(InstructionSets, AnAbsentOneIsRefused) {
  const TinyCheckpoint checkpoint;
  const std::string absent = system_info().instruction_sets[0] == "neon" ? "avx2" : "neon";
  const ForcedInstructionSet forced(absent);
  EXPECT_TRUE(refuses([&] { Engine engine(checkpoint.path()); }, {"FARSPAN_ISA", "baseline", absent}));
}

struct Hashes {
  uint64_t fixed16 = 0;
  uint64_t float32 = 0;
  bool operator==(const Hashes&) const = default;
};

// `make test-emulated` runs the row of NEON.
constexpr int kStoredVersion = 1;
const std::map<std::string, Hashes> kStoredHashes{
    {"avx2", {0x4D140981975BE5F5, 0x33C8E0BA12477BBE}},
    {"avx512", {0x2766F00E9E2B8ADC, 0x2E1CAC102BFA6379}},
    {"baseline", {0x2507E0C41D6222E5, 0xD077EDEED83A0FB0}},
    {"neon", {0xDAFD119A8E4ABC32, 0xC3EC0FC16EF39A47}},
};

// FNV-1a over the logits of two models. The dense one's layers span two groups of channels, and its prompt
// three segments.
uint64_t hash_of_logits(const char* dtype) {
  static const TinyCheckpoint dense(
      {.layers = 1, .hidden = 272, .heads = 2, .kv_heads = 1, .intermediate = 16});
  static const TinyCheckpoint experts({.head_dim = 32, .intermediate = 272, .experts = 6});
  uint64_t hash = 0xCBF29CE484222325;
  for (const auto& [checkpoint, length] : {std::pair{&dense, kLength}, {&experts, 20}}) {
    for (const float logit : Engine(checkpoint->path(), {.dtype = dtype}).logits(tiny_tokens(length), 20)) {
      hash = (hash ^ std::bit_cast<uint32_t>(logit)) * 0x100000001B3;
    }
  }
  return hash;
}

TEST(ArithmeticVersion, ChangesWheneverTheBitsDo) {
  const SystemInfo system = system_info();
  std::map<std::string, Hashes> hashes = kStoredHashes;
  for (const std::string& name : system.instruction_sets) {
    const ForcedInstructionSet forced(name);
    hashes[name] = {hash_of_logits("auto"), hash_of_logits("float32")};
  }
  if (hashes == kStoredHashes && system.arithmetic_version == kStoredVersion) return;

  std::string rows;
  for (const auto& [name, row] : hashes) {
    const bool is_stale = std::ranges::count(system.instruction_sets, name) == 0;
    rows += text("    {{\"{}\", {{0x{:016X}, 0x{:016X}}}}},{}\n", name, row.fixed16, row.float32,
                 is_stale ? "  // not run on this processor" : "");
  }
  FAIL() << (system.arithmetic_version == kStoredVersion
                 ? "The bits have changed. If that is meant, raise kArithmeticVersion, and then store:"
                 : "kArithmeticVersion has changed. Store:")
         << text("\n\nconstexpr int kStoredVersion = {};\n", system.arithmetic_version)
         << "const std::map<std::string, Hashes> kStoredHashes{\n"
         << rows << "};";
}

}  // namespace
}  // namespace farspan
