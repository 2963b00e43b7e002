#include "sampling/drafts.h"

#include <algorithm>

namespace farspan {
namespace {

using Score = int16_t;

constexpr int64_t kAlignedTokens = 24;
constexpr Score kSame = 16;
constexpr Score kReplaced = -16;
constexpr Score kSkipped = -24;  // the score for skipping a token of either side

// Three equal tokens earn one draft, and fifteen earn seven.
int64_t drafts_earned(int64_t score) { return score * score / 1800; }

// A score loses an eighth with each token, so that it stays below 8 * kSame and soon forgets an edit.
Score faded(Score score) { return static_cast<Score>(score - (score >> 3)); }

struct Alignment {
  Score score = 0;
  int64_t next = 0;  // the position after the match
};

// Finds the earlier place that is most like the end of `tokens`, the latest among equals. These passes over
// the ids cost little beside a step's pass over their keys, so there is no index. A match may have edits,
// since exact matches alone gain half as much on a passage whose verbs all change.
Alignment align_end(std::span<const Token> tokens) {
  const int64_t length = std::ssize(tokens);
  // Index j + 2 holds the score of the best alignment that ends at position j.
  std::vector<Score> scores(length + 2);
  std::vector<Score> before(length + 2);
  for (int64_t i = std::max<int64_t>(0, length - kAlignedTokens); i < length; ++i) {
    scores.swap(before);
    const Token token = tokens[i];
    for (int64_t j = 0; j < i; ++j) {
      const Score reached = std::max<Score>(faded(before[j + 1]), faded(before[j]) + kSkipped);
      const Score paired = reached + (tokens[j] == token ? kSame : kReplaced);
      const Score inserted = faded(before[j + 2]) + kSkipped;
      scores[j + 2] = std::max<Score>(std::max(paired, inserted), 0);
    }
  }
  const auto best = std::max_element(scores.rbegin(), scores.rend());
  return {.score = *best, .next = scores.rend() - best - 2};
}

}  // namespace

std::vector<Token> draft_from_context(std::span<const Token> tokens, int64_t max_drafts, int64_t extra) {
  const auto [score, next] = align_end(tokens);
  const int64_t count =
      score > 0 ? std::min({max_drafts, kMaxProposedDrafts, drafts_earned(score) + extra}) : 0;
  std::vector<Token> drafts;
  // A match that runs into the end goes on repeating.
  for (int64_t i = 0; i < count; ++i) drafts.push_back(tokens[next + i % (std::ssize(tokens) - next)]);
  return drafts;
}

}  // namespace farspan
