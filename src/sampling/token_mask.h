#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "farspan/sampling.h"

namespace farspan {

// Token t may be drawn if bit t % 32 of word t / 32 is set. An empty mask allows every token.
using TokenMask = std::vector<uint32_t>;

// Returns what the parameters and their constraint allow after `generated`. min_tokens gives way where only a
// stop token is left.
TokenMask allowed_tokens(const SamplingParams& params, std::span<const Token> generated, int64_t vocab_size);

bool allows_none(std::span<const uint32_t> mask);

}  // namespace farspan
