#include "sampling/head_drafts.h"

#include <algorithm>

#include "sampling/drafts.h"

namespace farspan {
namespace {

// With Qwen3.5's vocabulary, more tokens than these cost about as much as they gain.
constexpr int64_t kCommonTokens = 32768;
constexpr int64_t kBlockTokens = 64;
constexpr size_t kLatestTokens = 8192;

// A match that earns so many drafts is surer than the head, and costs nothing.
constexpr int64_t kGoodMatchDrafts = 4;
constexpr double kDecay = 0.97;  // Each guess multiplies the sums of earlier ones by this.
// A head that does not pay still guesses once in so many steps, to notice when it would.
constexpr int64_t kProbeSteps = 8;
constexpr double kMinConfidence = 1e-9;

}  // namespace

DraftVocabulary::DraftVocabulary(std::span<const Token> context)
    : blocks_(kCommonTokens / kBlockTokens, true) {
  for (const Token token : context.last(std::min(kLatestTokens, context.size()))) {
    const int64_t block = token / kBlockTokens;
    if (block >= std::ssize(blocks_)) blocks_.resize(block + 1);
    blocks_[block] = true;
  }
}

void DraftVocabulary::join(const DraftVocabulary& other) {
  blocks_.resize(std::max(blocks_.size(), other.blocks_.size()));
  for (size_t block = 0; block < other.blocks_.size(); ++block)
    blocks_[block] = blocks_[block] || other.blocks_[block];
}

std::vector<Interval> DraftVocabulary::ranges() const {
  std::vector<Interval> ranges;
  for (int64_t block = 0; block < std::ssize(blocks_); ++block) {
    if (!blocks_[block]) continue;
    const Interval own = Interval{block, block + 1} * kBlockTokens;
    if (ranges.empty() || ranges.back().end < own.begin) ranges.push_back(own);
    ranges.back().end = own.end;
  }
  return ranges;
}

int64_t DraftVocabulary::size() const { return std::ranges::count(blocks_, true) * kBlockTokens; }

void HeadDrafts::learn(std::span<const Token> tokens) {
  for (size_t i = 0; i < guesses_.size() && first_position_ + i < tokens.size(); ++i) {
    const bool right = guesses_[i].token == tokens[first_position_ + i];
    tries_ = tries_ * kDecay + 1;
    hits_ = hits_ * kDecay + (right ? 1 : 0);
    confidences_ = confidences_ * kDecay + std::max<double>(guesses_[i].confidence, kMinConfidence);
    if (!right) break;
  }
  guesses_.clear();
  first_position_ = tokens.size();
}

bool HeadDrafts::begin(std::span<const Token> tokens, int64_t max_drafts, int64_t extra,
                       const DraftCosts& costs) {
  learn(tokens);
  max_drafts_ = std::min(max_drafts, kMaxProposedDrafts);
  drafts_ = draft_from_context(tokens, max_drafts_, extra);
  if (max_drafts_ == 0 || std::ssize(drafts_) >= std::max<int64_t>(kGoodMatchDrafts + extra, 1)) return false;

  vocabulary_ = DraftVocabulary(tokens);
  // In a batch a draft delays the others too, and while a step waits for the disk it costs less. But there
  // each guess waits for the disk too.
  verify_cost_ =
      costs.verify * (extra <= 0 ? static_cast<double>(1 - extra) : 1 / static_cast<double>(1 + extra));
  guess_cost_ = costs.layer + (extra > 0 ? costs.cache : 0) +
                costs.logit * static_cast<double>(std::min(vocabulary_.size(), costs.vocab_size));
  all_accepted_ = expected_tokens_ = step_cost_ = 1;
  const double break_even = verify_cost_ + guess_cost_;
  return acceptance() > break_even || (break_even < 1 && ++idle_steps_ % kProbeSteps == 0);
}

// A draft pays if it adds more tokens for its cost than the step has so far.
bool HeadDrafts::take(Token token, float confidence) {
  guesses_.push_back({token, confidence});
  step_cost_ += guess_cost_;
  // The head's probabilities are scaled to how often it has been right.
  all_accepted_ *= std::min(1.0, confidence * hits_ / confidences_);
  if (all_accepted_ * step_cost_ <= verify_cost_ * expected_tokens_) return false;
  drafts_.resize(guesses_.size());
  drafts_.back() = token;
  expected_tokens_ += all_accepted_;
  step_cost_ += verify_cost_;
  return std::ssize(drafts_) < max_drafts_ &&
         all_accepted_ * acceptance() * step_cost_ > (verify_cost_ + guess_cost_) * expected_tokens_;
}

}  // namespace farspan
