#include "sampling/head_drafts.h"

#include <algorithm>

#include "sampling/drafts.h"

namespace farspan {
namespace {

// A match that earns so many drafts is surer than the head, and costs nothing.
constexpr int64_t kGoodMatchDrafts = 4;
constexpr double kKept = 0.97;  // of the sums, at each guess
// A head that does not pay still guesses once in so many steps, to notice when it would.
constexpr int64_t kProbeSteps = 8;

}  // namespace

void DraftVocabulary::see(std::span<const Token> tokens) {
  for (const Token token : tokens.subspan(std::min(seen_, tokens.size()))) {
    const int64_t block = token / kBlockTokens;
    if (block >= std::ssize(blocks_)) blocks_.resize(block + 1);
    blocks_[block] = true;
  }
  seen_ = tokens.size();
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
    !ranges.empty() && ranges.back().end == own.begin ? void(ranges.back().end = own.end)
                                                      : ranges.push_back(own);
  }
  return ranges;
}

int64_t DraftVocabulary::size() const { return std::ranges::count(blocks_, true) * kBlockTokens; }

void HeadDrafts::learn(std::span<const Token> tokens) {
  for (size_t i = 0; i < guesses_.size() && first_position_ + i < tokens.size(); ++i) {
    const bool right = guesses_[i].token == tokens[first_position_ + i];
    tries_ = tries_ * kKept + 1;
    hits_ = hits_ * kKept + (right ? 1 : 0);
    confidences_ = confidences_ * kKept + guesses_[i].confidence;
    if (!right) break;
  }
  guesses_.clear();
  first_position_ = tokens.size();
}

bool HeadDrafts::begin(std::span<const Token> tokens, int64_t max_drafts, int64_t extra,
                       const DraftCosts& costs) {
  learn(tokens);
  vocabulary_.see(tokens);
  max_drafts_ = std::min(max_drafts, kMaxProposedDrafts);
  drafts_ = draft_from_context(tokens, max_drafts_, extra);
  if (max_drafts_ == 0 || std::ssize(drafts_) >= kGoodMatchDrafts + std::max<int64_t>(extra, 0)) return false;

  // In a batch a draft delays the others too, and while a step waits for the disk it costs less.
  verify_cost_ =
      costs.verify * (extra <= 0 ? static_cast<double>(1 - extra) : 1 / static_cast<double>(1 + extra));
  guess_cost_ =
      costs.layer + costs.logit * static_cast<double>(std::min(vocabulary_.size(), costs.vocab_size));
  all_accepted_ = expected_tokens_ = step_cost_ = 1;
  return acceptance() > verify_cost_ + guess_cost_ || ++idle_steps_ % kProbeSteps == 0;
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
