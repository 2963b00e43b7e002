#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "farspan/engine.h"

namespace farspan {

// The tracks of one kind, over all layers.
struct TrackFootprint {
  std::string name;
  int64_t count = 0;
  int64_t tokens_per_row = 1;  // 0 for a recurrent state, which has no rows
  bool bounded = false;        // it keeps only its latest rows
  int64_t bytes = 0;           // for one sequence, between steps
};

// What a model would take for one sequence, and what this machine has. With several ranks, all on this
// machine, the bytes are those of the one with the most.
struct Footprint {
  std::string model_type;
  int64_t max_model_len = 0;
  int64_t context = 0;
  std::string kv_cache_dtype;  // "auto" resolved
  int64_t weight_bytes = 0;    // in the formats that the config names, less what is never read
  int64_t weight_memory = 0;   // in RAM, in the formats in which the engine holds them
  bool weights_fit = false;    // if not, they are read from their files as they are needed
  std::vector<TrackFootprint> tracks;
  int64_t kv_bytes_per_token = 0;
  int64_t cache_bytes = 0;
  int64_t cache_budget = 0;        // kv_memory, or what an engine would choose
  int64_t kv_capacity_tokens = 0;  // that the budget holds
  int64_t kv_memory_needed = 0;    // a budget for the context and the windows of a step, in whole MiB
  bool cache_fits = false;         // in the budget, and in memory
  bool both_fit = false;           // the weights and kv_memory_needed, side by side in memory
  int64_t available_memory = 0;
  int64_t tensor_parallel_size = 1;
  // Each rank sends the others so many bytes for a token that is alone in its step, and for a prompt token.
  int64_t decode_bytes_sent = 0;
  int64_t prefill_bytes_sent = 0;
  std::string weight_types{};  // like ModelInfo::weight_types; without weights, what config.json announces

  // These three are as in ModelInfo.
  std::string device{};
  std::string device_reason{};
  int64_t n_cpu_moe = 0;
  int64_t layers = 0;
  int64_t gpu_memory = 0;         // that is free, within gpu_memory_utilization
  int64_t gpu_weight_memory = 0;  // about what loading takes of it
  bool cache_on_gpu = false;
  std::string gpu_shortfall{};  // why an engine would be refused for want of the GPU's memory, or empty

  int64_t model_len = 0;       // the longest context that the config allows, whatever max_model_len is
  std::string extension{};     // the hf_overrides, as JSON, that allow the context; empty if it needs none
  int64_t kv_disk_needed = 0;  // a kv_disk that holds the context and a few snapshots, for all ranks
  int64_t min_kv_memory = 0;   // the smallest budget that works with a kv_dir
  double flops_per_token = 0;  // without the output head
  double flops_per_key = 0;    // a token's added cost for each token before it
};

// Reads only a folder's config.json, or a GGUF file's header and vectors. The context defaults to
// max_model_len, and may exceed it. It is a footprint in memory: kv_dir plays no part.
Footprint footprint(const std::filesystem::path& model, std::optional<int64_t> context = {},
                    EngineOptions options = {});

// The seconds of one token: a fixed part, and a part for each token before it.
struct TokenTimes {
  double prefill = 0;
  double prefill_per_key = 0;
  double decode = 0;
  double decode_per_key = 0;
};

// Reads what `footprint` does, and then times this machine's kernels for about a second. The estimate is for
// weights and a KV cache in memory. There is none for a GPU or for several ranks.
std::optional<TokenTimes> estimate_token_times(const std::filesystem::path& model,
                                               EngineOptions options = {});

}  // namespace farspan
