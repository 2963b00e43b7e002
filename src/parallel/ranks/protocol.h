#pragma once

// What the caller and rank 0 say to each other.
//
// Rank 0 connects to the caller. That first socket is a lifeline: each byte on it asks for another
// connection, and its end ends the ranks. The others are Channels, one for each thread that is calling.

#include <cstdint>
#include <filesystem>

#include "engine/runner.h"
#include "farspan/engine.h"
#include "parallel/wire.h"
#include "plan/options.h"
#include "sampling/fields.h"

namespace farspan {

struct Opening {
  std::filesystem::path folder{};
  EngineOptions options{};
  ModelSlice model_slice{};
};

// In a message, a Call is followed by the arguments of Service's method. `open` comes first, with a version
// and an Opening. SamplingParams are followed by the id of their constraint, if they have one, and the reply
// to such a call ends with the ids that rank 0 has released.
enum class Call : uint8_t {
  open,
  submit,
  advance,
  take,
  cancel_all,
  cancel,
  idle,
  generate,
  logits,
  attention_mass,
  check_tokens,
  replay,
  advance_refresh,
  keep,
  add_hook,
  remove_hook,
  stats,
  take_warnings
};
// Rank 0 sends these to the caller during a call.
enum class Callback : uint8_t { interrupt, update, hook, restrict, predict };

FARSPAN_FIELDS(Opening, folder, options, model_slice)
FARSPAN_FIELDS(Update, request, prompt_tokens_done, cached_tokens, token, logprobs, prompt_logprobs,
               finish_reason, error, failure, attention)
FARSPAN_FIELDS(RefreshState, tokens, start, stored, total_tokens, replaced_tokens, files_removed,
               bytes_removed, keys)
FARSPAN_FIELDS(KeepOrder, document, tokens, syncs, salt)
FARSPAN_FIELDS(ModelInfo, model_type, vocab_size, layers, heads, max_model_len, eos_tokens, weight_bytes,
               kv_cache_dtype, kv_bytes_per_token, kv_capacity_tokens, threads, device, tensor_parallel_size,
               quantization, weight_types, device_reason, n_cpu_moe)
FARSPAN_FIELDS(Stats, kv_bytes_memory, kv_bytes_device, kv_bytes_disk, pages_live, pages_total, running,
               waiting, steps, preemptions, prompt_tokens, cached_tokens, generated_tokens, disk_bytes_read,
               disk_bytes_written, disk_damaged_entries, disk_failed_writes, kernels, drafted_tokens,
               accepted_drafts)

}  // namespace farspan
