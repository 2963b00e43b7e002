#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "cache/disk/disk_tier.h"
#include "cache/layout.h"
#include "farspan/engine.h"
#include "models/model.h"

namespace farspan {

// max_model_len, or the model's own length. Refuses one beyond that.
int64_t context_length(const EngineOptions& options, const ModelSpec& spec);

// Refuses a request that is malformed or can never fit, saying what would make it fit.
class RequestLimits {
 public:
  RequestLimits(const ModelSpec& spec, int64_t context_length, int64_t overrun,
                const PageManagerOptions& cache, const CacheLayout& layout, const DiskTier* disk, bool on_gpu)
      : spec_(spec),
        context_length_(context_length),
        overrun_(overrun),
        cache_(cache),
        layout_(layout),
        disk_(disk),
        on_gpu_(on_gpu) {}

  // Returns the most tokens that the request may generate, which is at least 1.
  int64_t check_generation(std::span<const Token> prompt, const SamplingParams& params) const;
  // For a result of `width` floats, called `what`, at each of the last tokens. Returns how many those are.
  int64_t check_rows(std::span<const Token> tokens, std::optional<int64_t> last, const char* what,
                     int64_t width) const;

 private:
  int64_t capacity() const { return cache_.pages * cache_.page_tokens; }
  void check_ids(const char* name, std::span<const Token> tokens) const;
  void check_prompt(std::span<const Token> prompt) const;
  void check_capacity(int64_t prompt, int64_t generated) const;
  std::string how_to_hold(int64_t tokens) const;
  std::string how_to_allow(int64_t length) const;

  const ModelSpec& spec_;
  int64_t context_length_;
  int64_t overrun_;  // tokens that a completion may run past it
  const PageManagerOptions& cache_;
  const CacheLayout& layout_;
  const DiskTier* disk_;
  bool on_gpu_;  // all of the cache is
};

}  // namespace farspan
