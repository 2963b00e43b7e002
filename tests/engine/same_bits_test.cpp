// The same-bits rule: a request's logits do not depend on how it was run, and change only with the version.

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <map>
#include <random>
#include <set>

#include "backends/cpu/cpu_backend.h"
#include "core/error.h"
#include "engine/harness.h"
#include "engine/runner.h"
#include "farspan/system.h"
#include "ops/attention.h"
#include "support/random_blocks.h"

namespace farspan {
namespace {

// Three segments, so that the order of folding them matters.
constexpr int64_t kLength = 2 * kSegmentKeys + 37;
// A sanitizer makes the long grids slow, so it takes a sample of them.
#ifdef __SANITIZE_ADDRESS__
constexpr int64_t kStride = 37;
#else
constexpr int64_t kStride = 1;
#endif

struct Variant {
  const char* name;
  Family family;
  const char* dtype = "auto";
  const char* kv_cache_dtype = "auto";
  bool int8 = false;
};

void PrintTo(const Variant& variant, std::ostream* out) { *out << variant.name; }

// So many drafts follow a token, of which the first `right` are kept.
struct Drafts {
  int64_t count = 0;
  int64_t right = 0;
};

// A request that is fed the test's own tokens, whatever its logits say.
struct Script {
  int64_t prompt;
  int64_t length;
  std::function<Drafts(int64_t position)> drafts_after = [](int64_t) { return Drafts{}; };
};

class SameBits : public testing::TestWithParam<Variant> {
 protected:
  static EngineOptions of_variant(EngineOptions options = {}) {
    options.dtype = GetParam().dtype;
    options.kv_cache_dtype = GetParam().kv_cache_dtype;
    if (GetParam().int8) options.quantization = "int8";
    options.threads = options.threads.value_or(1);
    return options;
  }
  static bool has_state() { return GetParam().family == Family::qwen3_5; }
  Engine open(const EngineOptions& options = {}) const {
    return Engine(checkpoint.path(), of_variant(options));
  }

  // Returns the logits of `tokens`, computed in one step on one thread.
  const std::vector<float>& expected() const {
    static std::map<std::string, std::vector<float>> known;
    std::vector<float>& logits = known[GetParam().name];
    if (logits.empty()) logits = open({.max_num_batched_tokens = kLength}).logits(tokens);
    return logits;
  }

  // Compares the last rows of the logits of the first `length` tokens.
  testing::AssertionResult is_expected(std::span<const float> logits, int64_t length = kLength) const {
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

  // Plays the engine's part, and checks the logits from each prompt's last token on.
  void play(Runner& runner, Scheduler& scheduler, const std::vector<Script>& scripts) const {
    std::vector<int64_t> wrong_from(scripts.size(), kLength);  // the position of a script's first wrong draft
    int64_t unchecked = 0;
    for (SequenceId id = 0; id < std::ssize(scripts); ++id) {
      scheduler.add(id, std::span(tokens).first(scripts[id].prompt), scripts[id].prompt - 1);
      unchecked += scripts[id].length - scripts[id].prompt + 1;
    }
    for (StepPlan plan = scheduler.plan(); !plan.chunks.empty() && !HasFailure(); plan = scheduler.plan()) {
      const auto check = [&](std::span<const LogitsRow> rows) {
        for (const auto& [chunk, position, logits] : rows) {
          if (position >= wrong_from[plan.chunks[chunk].sequence]) continue;
          --unchecked;
          EXPECT_TRUE(is_expected(logits, position + 1)) << "script " << plan.chunks[chunk].sequence;
        }
      };
      runner.run(plan, {check}, [] {}, {});
      scheduler.complete(plan, 1e-3);
      for (const Chunk& chunk : plan.chunks) {
        const SequenceId id = chunk.sequence;
        const int64_t end = std::min(chunk.end, wrong_from[id]);
        if (chunk.drafts > 0) scheduler.keep_drafts(id, end - (chunk.end - chunk.drafts));
        if (end == scripts[id].length) {
          scheduler.remove(id);
        } else if (chunk.first_output < chunk.end) {
          scheduler.append(id, tokens[end]);
          const Drafts drafts = scripts[id].drafts_after(end);
          Tokens guesses(&tokens[end + 1], &tokens[end + 1 + drafts.count]);
          for (Token& guess : std::span(guesses).subspan(drafts.right)) guess = (guess + 1) % kTinyVocabulary;
          scheduler.propose(id, guesses);
          wrong_from[id] = end + 1 + drafts.right;
        }
      }
    }
    EXPECT_EQ(unchecked, 0);
    EXPECT_EQ(scheduler.page_manager().pages_held(), 0);
  }
  void play(const std::vector<Script>& scripts) const {
    Runner runner(checkpoint.path(), of_variant({.enable_prefix_caching = false, .speculative = "ngram"}));
    Scheduler scheduler(runner.scheduler_options());
    play(runner, scheduler, scripts);
  }

  // The first `shared` of `tokens`, and then others.
  Tokens parting_after(int64_t shared, int64_t others) const {
    Tokens prompt(tokens.begin(), tokens.begin() + shared);
    for (int64_t i = 0; i < others; ++i) prompt.push_back((tokens[shared + i] + 1) % kTinyVocabulary);
    return prompt;
  }

  const TinyCheckpoint checkpoint{GetParam().family};
  const Tokens tokens = tiny_tokens(kLength);
};

TEST_P(SameBits, WhateverTheThreadsChunksAndPages) {
  EXPECT_TRUE(is_expected(open({.threads = 3, .kvcache_block_size = 4096}).logits(tokens)));
  EXPECT_TRUE(is_expected(
      open({.threads = 2, .max_num_batched_tokens = 67, .kvcache_block_size = 16}).logits(tokens)));
}

// A hook makes the model call its ops one by one, in place of the fused ones.
TEST_P(SameBits, OnManyThreadsWithAndWithoutAHook) {
  for (const bool hooked : {false, true}) {
    Engine engine = open({.threads = 24, .max_num_batched_tokens = 100, .enable_prefix_caching = false});
    if (hooked) engine.add_hook("layers.0.x_input", [](const Tap&) { return false; });
    EXPECT_TRUE(is_expected(engine.logits(tiny_tokens(301)), 301)) << hooked;
  }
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
    // A state is kept where two prompts have parted.
    if (has_state()) engine.logits(parting_after(kSegmentKeys + 300, 9), 1);
    const int64_t before = engine.stats().cached_tokens;
    EXPECT_TRUE(is_expected(engine.logits(tokens, 700))) << page;
    const bool by_page = page == 32 && !engine.info().model_type.ends_with("v4");
    EXPECT_EQ(engine.stats().cached_tokens - before, kSegmentKeys + (by_page ? 288 : 256));
  }
}

TEST_P(SameBits, InAnyCompany) {
  Engine engine = open({.max_num_batched_tokens = 300});
  for (uint32_t seed = 1; seed <= 6; ++seed) engine.submit(tiny_tokens(seed * 60, seed), sampled(seed, 12));
  EXPECT_TRUE(is_expected(engine.logits(tokens)));
  EXPECT_GT(engine.stats().generated_tokens, 6);
}

// No kv_memory leaves a tiny V4 the windows of two sequences and few pages, so the scheduler is given fewer.
TEST_P(SameBits, AfterPreemption) {
  for (const bool reuse : {true, false}) {
    Runner runner(checkpoint.path(), of_variant({.kvcache_block_size = 16, .enable_prefix_caching = reuse}));
    SchedulerOptions options = runner.scheduler_options();
    options.cache.pages =
        (kSegmentKeys + 128) / options.cache.page_tokens + 2 * options.cache.state.slot_pages;
    Scheduler scheduler(options);
    play(runner, scheduler, {{10, 140}, {kSegmentKeys - 10, kSegmentKeys + 100}});
    EXPECT_GT(scheduler.preemptions(), 0);
  }
}

TEST_P(SameBits, AfterAbandonedSteps) {
  Engine engine = open({.max_num_batched_tokens = 37});
  const Job job{tiny_tokens(250), sampled(1, 20)};
  std::minstd_rand random;
  int64_t abandoned = 0;
  const Interrupt now_and_then = [&] { return random() % 4 == 0 && ++abandoned > 0; };
  EXPECT_TRUE(same(run_together(engine, {job, {tiny_tokens(90, 1), sampled(2, 50)}}, now_and_then)[0],
                   open().generate(job.prompt, job.params)));
  EXPECT_GT(abandoned, 20);
}

TEST_P(SameBits, InChunksOfThree) {
  EXPECT_TRUE(is_expected(open({.max_num_batched_tokens = 3}).logits(tiny_tokens(260)), 260));
}

// Each is followed by a decode, which reads what the prefill left behind.
TEST_P(SameBits, AfterAPromptOfAnyLength) {
  std::vector<Script> scripts;
  for (int64_t length = 1; length <= 260; length += kStride) scripts.push_back({length, length + 1});
  play(scripts);
}

TEST_P(SameBits, WhereverAPromptPartsFromAnEarlierOne) {
  Engine engine = open({.max_num_seqs = 1});
  Engine cold = open({.enable_prefix_caching = false});
  engine.logits(tiny_tokens(700), 1);
  engine.logits(tiny_tokens(300, 1), 1);
  for (const int64_t shared : {512, 259, 256, 129, 128, 127}) {
    const Job job{parting_after(shared, 9), sampled(1, 3)};
    const Completion warm = engine.generate(job.prompt, job.params);
    EXPECT_TRUE(same(warm, cold.generate(job.prompt, job.params))) << shared;
    // By the end of the 700 tokens, a V4 has dropped the window snapshot at 128. The first prompt to miss it
    // puts it back.
    const bool has_snapshot = shared != 129 || !engine.info().model_type.ends_with("v4");
    // The 700 tokens leave their state at 384 and 640, and the prompt that parts at 259 leaves it at 128 and
    // 256.
    const int64_t with_state = shared == 512 ? 384 : shared == 259 ? 0 : shared / 128 * 128;
    EXPECT_EQ(warm.cached_tokens, has_state() ? with_state : has_snapshot ? shared / 128 * 128 : 0) << shared;
  }
}

TEST_P(SameBits, InAConversationThatReusesEachTurn) {
  Engine engine = open();
  const auto reused_of = [&](int64_t length) {
    const int64_t before = engine.stats().cached_tokens;
    EXPECT_TRUE(is_expected(engine.logits(tiny_tokens(length), 1), length));
    return engine.stats().cached_tokens - before;
  };
  EXPECT_EQ(reused_of(1024), 0);
  EXPECT_EQ(reused_of(1024), 1024 - 128);
  for (int64_t before = 1024; before + 101 <= kLength; before += 101)
    EXPECT_EQ(reused_of(before + 101), before / 128 * 128);
}

TEST_P(SameBits, WithDraftsAtEveryStep) {
  std::minstd_rand random;
  const auto until = [&](int64_t length) {
    return [&random, length](int64_t position) {
      const int64_t count =
          static_cast<int64_t>(random() % ((has_state() ? kMaxProposedDrafts : kMaxDrafts) + 1));
      return Drafts{count, std::min(static_cast<int64_t>(random() % (count + 1)), length - 1 - position)};
    };
  };
  play({{1, 300, until(300)}, {kSegmentKeys - 40, kSegmentKeys + 170, until(kSegmentKeys + 170)}});
}

constexpr auto kVariants = std::to_array<Variant>({
    {"dense", Family::qwen3},
    {"experts", Family::qwen3_moe},
    {"float32", Family::qwen3_moe, "float32"},
    {"fp8", Family::qwen3, "auto", "fp8"},
    {"int8", Family::qwen3_moe, "auto", "int8", true},
    {"v3", Family::deepseek_v3},
    {"v32", Family::deepseek_v32},
    {"v32_float32", Family::deepseek_v32, "float32"},
    {"v32_fp8", Family::deepseek_v32, "auto", "fp8"},
    {"v4", Family::deepseek_v4},
    {"v4_float32", Family::deepseek_v4, "float32"},
    {"v4_quantised_fp8", Family::deepseek_v4_quantised, "auto", "fp8"},
    {"hybrid", Family::qwen3_5},
});
INSTANTIATE_TEST_SUITE_P(Models, SameBits, testing::ValuesIn(kVariants), testing::PrintToStringParamName());

// A compressor's state is float32 in every format, so one variant stands for all.
class SameBitsOfCompressors : public SameBits {};

TEST_P(SameBitsOfCompressors, WhateverDraftsCrossTheEndOfAGroup) {
  std::vector<Script> scripts;
  int64_t cases = 0;
  for (const int64_t late : {126, 127, 128}) {
    for (int64_t count = 1; count <= 8; ++count) {
      for (int64_t right = 0; right <= count; ++right) {
        const auto drafts_after = [=](int64_t position) {
          return position == 3 + late % 2 || position == late ? Drafts{count, right} : Drafts{};
        };
        if (cases++ % kStride == 0) scripts.push_back({1, late + 140, drafts_after});
      }
    }
  }
  play(scripts);
}

INSTANTIATE_TEST_SUITE_P(Models, SameBitsOfCompressors, testing::Values(Variant{"v4", Family::deepseek_v4}),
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
  const std::string absent = system_info().instruction_sets[0].starts_with("neon") ? "avx2" : "neon";
  const ForcedInstructionSet forced(absent);
  EXPECT_TRUE(refuses([&] { Engine engine(checkpoint.path()); }, {"FARSPAN_ISA", "baseline", absent}));
}

struct Hashes {
  uint64_t fixed16 = 0;
  uint64_t float32 = 0;
  uint64_t deepseek = 0;
  uint64_t blocks = 0;
  uint64_t hybrid = 0;
  bool operator==(const Hashes&) const = default;
};

// By rounding_of. `make test-arm` and `make test-stand-in` run the rows that this processor cannot.
constexpr int kStoredVersion = 5;
const std::map<std::string, Hashes> kStoredHashes{
    {"avx2",
     {0xD54A76E523376600, 0x33C8E0BA12477BBE, 0xFDF8B66F91D1E742, 0x4DE86930F5E12597, 0xA1251E0BDC90E5E3}},
    {"avx512",
     {0x8E0BC216B1BA60C2, 0x2E1CAC102BFA6379, 0x4D06D89735477B37, 0x4DE86930F5E12597, 0xD1C13D8ACD181AE7}},
    {"baseline",
     {0xBF6ACF33FFFCBBB3, 0xD077EDEED83A0FB0, 0xBD15E5CF5FB33364, 0xA9928B0EB4F89756, 0x902CCCF9D850CF55}},
    {"neon",
     {0x32BD0DD2941CEBF1, 0xC3EC0FC16EF39A47, 0x1658246E93F6E3D4, 0x4DE86930F5E12597, 0xC329387E5F06B4F2}},
};

constexpr uint64_t kEmptyHash = 0xCBF29CE484222325;

// FNV-1a
uint64_t hash_values(uint64_t hash, const std::vector<float>& values) {
  for (const float value : values) hash = (hash ^ std::bit_cast<uint32_t>(value)) * 0x100000001B3;
  return hash;
}

// It covers the last logits of a prompt.
uint64_t hash_logits(uint64_t hash, const TinyCheckpoint& checkpoint, const EngineOptions& options,
                     int64_t length) {
  return hash_values(hash, Engine(checkpoint.path(), options).logits(tiny_tokens(length), 20));
}

// The dense model's layers span two groups of channels, and its prompt three segments.
uint64_t hash_of_qwen3(const EngineOptions& options, uint64_t hash = kEmptyHash) {
  static const TinyCheckpoint dense(
      {.layers = 1, .hidden = 272, .heads = 2, .kv_heads = 1, .intermediate = 16});
  static const TinyCheckpoint experts({.head_dim = 32, .intermediate = 272, .experts = 6});
  return hash_logits(hash_logits(hash, dense, options, kLength), experts, options, 20);
}

uint64_t hash_of_fixed_point() {
  return hash_of_qwen3({.kv_cache_dtype = "int8", .quantization = "int8"},
                       hash_of_qwen3({}, hash_of_qwen3({.dtype = "bfloat16"})));
}

// In each format, with a prompt longer than the window, both ratios and top-k.
uint64_t hash_of_deepseek() {
  uint64_t hash = kEmptyHash;
  for (const Variant& variant : kVariants) {
    if (variant.family == Family::qwen3 || variant.family == Family::qwen3_moe ||
        variant.family == Family::qwen3_5)
      continue;
    hash = hash_logits(hash, TinyCheckpoint(variant.family),
                       {.dtype = variant.dtype, .kv_cache_dtype = variant.kv_cache_dtype}, 150);
  }
  return hash;
}

// One product with each type, whose inputs have groups on both sides of the threshold for refining.
uint64_t hash_of_blocks(const std::string& instruction_set) {
  constexpr int64_t kRows = 8;
  constexpr int64_t kInputs = 512;
  constexpr int64_t kOutputs = 16;
  const auto backend = make_cpu_backend({.instruction_set = instruction_set});
  std::mt19937 random(1);
  std::vector<float> x(kRows * kInputs);
  for (float& value : x)
    value = static_cast<float>(static_cast<int32_t>(random())) / static_cast<float>(1 + random() % 200);
  uint64_t hash = kEmptyHash;
  for (const BlockInfo& block : kBlockTypes) {
    const std::vector<std::byte> bytes = test::random_blocks(block.type, kOutputs, kInputs, random);
    for (const Activations activations : {Activations::bits8, Activations::bits16}) {
      const auto matrix = backend->prepare(
          {.parts = {Weight(block.type, bytes.data(), kOutputs, kInputs)}, .activations = activations});
      std::vector<float> out(kRows * kOutputs);
      backend->linear(Tensor::dense(x.data(), DType::f32, {kRows, 1, kInputs}),
                      std::array<const Matrix*, 1>{matrix.get()},
                      Tensor::dense(out.data(), DType::f32, {kRows, 1, kOutputs}), Write::replace);
      hash = hash_values(hash, out);
    }
  }
  return hash;
}

TEST(ArithmeticVersion, ChangesWheneverTheBitsDo) {
  const SystemInfo system = system_info();
  std::map<std::string, Hashes> hashes = kStoredHashes;
  std::set<std::string> run;
  for (const std::string& name : system.instruction_sets) {
    const ForcedInstructionSet forced(name);
    const Hashes found{hash_of_fixed_point(), hash_of_qwen3({.dtype = "float32"}), hash_of_deepseek(),
                       hash_of_blocks(name),
                       hash_logits(kEmptyHash, TinyCheckpoint(Family::qwen3_5), {}, 150)};
    const std::string rounding = rounding_of(name);
    if (run.insert(rounding).second) hashes[rounding] = found;
    EXPECT_TRUE(hashes[rounding] == found) << name << " does not round as " << rounding << " does";
  }
  if (hashes == kStoredHashes && system.arithmetic_version == kStoredVersion) return;

  std::string rows;
  for (const auto& [name, row] : hashes) {
    const bool is_stale = !run.contains(name);
    rows += text("    {{\"{}\", {{0x{:016X}, 0x{:016X}, 0x{:016X}, 0x{:016X}, 0x{:016X}}}}},{}\n", name,
                 row.fixed16, row.float32, row.deepseek, row.blocks, row.hybrid,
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
