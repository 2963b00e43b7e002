#pragma once

#include <tuple>
#include <utility>

#include "farspan/sampling.h"

namespace farspan {

// The name and member of each field of SamplingParams but its constraint. Python's bindings and the messages
// between ranks both come from this table.
constexpr std::tuple kSamplingFields{
    std::pair{"temperature", &SamplingParams::temperature},
    std::pair{"top_p", &SamplingParams::top_p},
    std::pair{"top_k", &SamplingParams::top_k},
    std::pair{"min_p", &SamplingParams::min_p},
    std::pair{"seed", &SamplingParams::seed},
    std::pair{"max_tokens", &SamplingParams::max_tokens},
    std::pair{"stop_token_ids", &SamplingParams::stop_token_ids},
    std::pair{"ignore_eos", &SamplingParams::ignore_eos},
    std::pair{"logprobs", &SamplingParams::logprobs},
    std::pair{"prompt_logprobs", &SamplingParams::prompt_logprobs},
    std::pair{"presence_penalty", &SamplingParams::presence_penalty},
    std::pair{"frequency_penalty", &SamplingParams::frequency_penalty},
    std::pair{"repetition_penalty", &SamplingParams::repetition_penalty},
    std::pair{"min_tokens", &SamplingParams::min_tokens},
    std::pair{"logit_bias", &SamplingParams::logit_bias},
    std::pair{"allowed_token_ids", &SamplingParams::allowed_token_ids},
    std::pair{"bad_word_ids", &SamplingParams::bad_word_ids},
    std::pair{"logprob_token_ids", &SamplingParams::logprob_token_ids},
    std::pair{"cache_salt", &SamplingParams::cache_salt},
    std::pair{"attention_starts", &SamplingParams::attention_starts},
    std::pair{"attention_heads", &SamplingParams::attention_heads},
    std::pair{"attention_prompt_tokens", &SamplingParams::attention_prompt_tokens},
    std::pair{"skip_writing_prefix_cache", &SamplingParams::skip_writing_prefix_cache},
};

// Returns references to all the fields, as parallel/wire.h needs them.
inline auto fields_of(SamplingParams& params) {
  return std::apply([&](const auto&... field) { return std::tie(params.*field.second...); }, kSamplingFields);
}

}  // namespace farspan
