#include "engine/drafts.h"

#include <algorithm>

namespace farspan {
namespace {

constexpr int64_t kChanceMatch = 2;    // tokens, which say too little about the next
constexpr int64_t kLongestMatch = 48;  // that is looked for, which bounds the search

}  // namespace

// One pass over the ids is a ten-thousandth of a pass over their keys, so there is no index.
std::vector<Token> draft_from_context(std::span<const Token> tokens, int64_t most, int64_t others) {
  const int64_t length = std::ssize(tokens);
  int64_t longest = 0;
  int64_t next = 0;
  for (int64_t end = length - 1; end > 0 && longest < kLongestMatch; --end) {
    int64_t match = 0;
    while (match < std::min(end, kLongestMatch) && tokens[end - 1 - match] == tokens[length - 1 - match])
      ++match;
    if (match <= longest) continue;
    longest = match;
    next = end;
  }
  std::vector<Token> drafts;
  // A match that runs into the end goes on repeating.
  for (int64_t i = 0; i < std::min({most, kMostNgramDrafts, longest - kChanceMatch - others / 2}); ++i)
    drafts.push_back(tokens[next + i % (length - next)]);
  return drafts;
}

}  // namespace farspan
