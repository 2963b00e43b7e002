#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "cache/disk/disk_tier.h"
#include "farspan/engine.h"
#include "models/model.h"
#include "plan/plan.h"

namespace farspan {

// Refuses starts that do not rise from 0 within `length` tokens.
void check_span_starts(const char* name, std::span<const int32_t> starts, int64_t length);

// Refuses a request that is malformed or can never fit, saying what would make it fit.
class RequestLimits {
 public:
  // `cache` counts the pages on the disk too. All four outlive it.
  RequestLimits(const Plan& plan, const ModelSpec& spec, const PageManagerOptions& cache,
                const DiskTier* disk)
      : plan_(plan), spec_(spec), cache_(cache), disk_(disk) {}

  // Returns the maximum of tokens that the request may generate, which is at least 1.
  int64_t check_generation(std::span<const Token> prompt, const SamplingParams& params) const;
  // Checks a request for `width` floats, called `what`, at each of the last tokens. Returns the number of
  // rows.
  int64_t check_rows(std::span<const Token> tokens, std::optional<int64_t> last, const char* what,
                     int64_t width) const;

 private:
  int64_t capacity() const { return cache_.pages * cache_.page_tokens; }
  void check_ids(const char* name, std::span<const Token> tokens) const;
  void check_prompt(std::span<const Token> prompt) const;
  void check_attention(const SamplingParams& params, int64_t length) const;
  void check_capacity(int64_t prompt, int64_t generated) const;
  std::string how_to_hold(int64_t tokens) const;
  std::string how_to_allow(int64_t length) const;

  const Plan& plan_;
  const ModelSpec& spec_;
  const PageManagerOptions& cache_;
  const DiskTier* disk_;
};

}  // namespace farspan
