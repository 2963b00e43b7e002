#include "sampling/token_mask.h"

#include <algorithm>
#include <utility>

#include "core/integers.h"

namespace farspan {
namespace {

constexpr uint32_t bit_of(int64_t token) { return uint32_t{1} << (token % 32); }

TokenMask listed_or_all(std::span<const Token> listed, int64_t vocab_size) {
  TokenMask mask(ceil_div(vocab_size, 32), listed.empty() ? ~uint32_t{0} : 0);
  if (vocab_size % 32 != 0) mask.back() &= bit_of(vocab_size) - 1;
  for (const Token token : listed) mask[token / 32] |= bit_of(token);
  return mask;
}

bool would_complete(std::span<const Token> word, std::span<const Token> generated) {
  const size_t before = word.size() - 1;
  return before <= generated.size() && std::ranges::equal(word.first(before), generated.last(before));
}

}  // namespace

TokenMask allowed_tokens(const SamplingParams& params, std::span<const Token> generated, int64_t vocab_size) {
  const bool is_too_short = std::ssize(generated) < params.min_tokens;
  if (!params.constraint && params.allowed_token_ids.empty() && params.bad_word_ids.empty() && !is_too_short)
    return {};
  TokenMask mask = listed_or_all(params.allowed_token_ids, vocab_size);
  for (const std::vector<Token>& word : params.bad_word_ids) {
    if (would_complete(word, generated)) mask[word.back() / 32] &= ~bit_of(word.back());
  }
  if (params.constraint) params.constraint->restrict(generated, mask);
  if (!is_too_short) return mask;

  TokenMask going_on = mask;
  for (const Token token : params.stop_token_ids) {
    if (token < vocab_size) going_on[token / 32] &= ~bit_of(token);
  }
  return allows_none(going_on) ? std::move(mask) : std::move(going_on);
}

bool allows_none(std::span<const uint32_t> mask) {
  return !mask.empty() && std::ranges::all_of(mask, [](uint32_t word) { return word == 0; });
}

}  // namespace farspan
