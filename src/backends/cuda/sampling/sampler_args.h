#pragma once

// The arguments of the kernels that sample. The first summarises each group of a row's tokens, on many
// blocks. The second has one block for a row, and reads only the groups that the summaries leave in question.

#include "backends/cuda/device/kernel_views.h"

namespace farspan::cuda {

constexpr int kGroupTokens = 256;
constexpr int kTokenBits = 18;
// Weights are added as integers, so their sums are the same in any order. The best token weighs this much.
constexpr float kFullWeight = 0x1p40F;

// One row's parameters. Offsets count words from SampleArgs::lists.
struct DrawArgs {
  enum class Kind : uint8_t { given, greedy, random };

  Kind kind = Kind::given;
  int given = 0;
  double fraction = 0;
  float scale = 0;  // log2(e) / temperature
  int top_k = 0;    // 0, or less than the vocabulary's size
  double top_p = 1;
  float min_p = 0;

  float frequency_penalty = 0;
  double presence_penalty = 0;
  double repetition_penalty = 1;
  // The offset of the tokens to penalise: `prompt` of the prompt, and then `generated` more.
  int64_t history = 0;
  int prompt = 0;
  int generated = 0;
  int64_t allowed = -1;  // the offset of a bit for each token, or -1

  int logprobs = -1;       // how many best tokens to report, or -1 for no log-probability at all
  int64_t first_best = 0;  // where those go in SampleArgs::best

  FARSPAN_DEVICE bool is_penalised() const { return prompt + generated > 0; }
  FARSPAN_DEVICE bool changes_logits() const { return is_penalised() || allowed >= 0; }
};

struct alignas(16) GroupSummary {
  float max;  // the group's largest score
  int token;  // the first that has it
  float sum;  // the sum of the group's weights, where `token` weighs 1
  int non_finite;
};

// It starts as zeros.
struct DrawResult {
  int token;
  int non_finite;
  // These are written only for log-probabilities: the token's logit, the row's largest, and the sum of its
  // weights at a temperature of 1.
  float logit;
  float max;
  uint64_t total;
};

struct alignas(8) TokenLogit {
  int token;
  float logit;
};

struct SampleArgs {
  Rows<const float> logits;
  int rows = 0;
  int vocabulary = 0;
  int groups = 0;
  const DrawArgs* draws = nullptr;
  const int32_t* lists = nullptr;

  // These are scratch. A row's scores are its logits after penalties and bans, and are stored if they differ.
  Rows<float> scores;
  Rows<GroupSummary> of_scores;
  Rows<GroupSummary> of_logits;  // absent if no row wants log-probabilities

  int32_t* tokens = nullptr;  // optional
  const int32_t* marks = nullptr;
  int mark_count = 0;
  // These are pinned, so no copy follows the kernels.
  DrawResult* results = nullptr;
  TokenLogit* best = nullptr;  // each row's best tokens, unsorted
  int32_t* marks_on_host = nullptr;
};

void launch_summarise(const SampleArgs& args, Stream stream);
void launch_draw(const SampleArgs& args, Stream stream);

}  // namespace farspan::cuda
