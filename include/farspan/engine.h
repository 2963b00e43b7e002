#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "farspan/error.h"
#include "farspan/sampling.h"
#include "farspan/tensor.h"

namespace farspan {

using RequestId = int64_t;  // counts from 0, in the order of submission
using HookId = int64_t;

// docs/python.md describes each option.
struct EngineOptions {
  // The tuned path stores 12 bits with "bfloat16", 16 with "float16", and with "auto" what the model allows.
  // "float32" rounds nothing.
  std::string dtype = "auto";
  std::string device = "auto";             // "auto", "cpu" or "cuda"
  std::optional<int> threads{};            // unset: the physical cores that the process may use
  std::optional<int64_t> max_model_len{};  // unset: the model's own length
  int64_t max_num_seqs = 64;
  int64_t max_num_batched_tokens = 2048;  // an upper bound; a step is also limited in time and memory
  int64_t kvcache_block_size = 128;       // tokens per page: a power of two from 16 to 4096
  bool enable_prefix_caching = true;
  std::string kv_cache_dtype = "auto";            // or "float16", "fp8" or "int8"
  std::optional<int64_t> kv_memory{};             // bytes; unset: sized from free memory
  std::optional<std::filesystem::path> kv_dir{};  // the KV cache spills here, and outlives the engine
  std::optional<int64_t> kv_disk{};               // bytes; unset: most of the free space
  std::string hf_overrides{};                     // a JSON object laid over config.json

  // These apply only on a GPU; see docs/cuda.md.
  bool enable_cpu_offload = false;          // the KV cache is in pinned memory, and passes through the GPU
  std::optional<int64_t> num_gpu_blocks{};  // GPU slots with offload, else pages of the KV cache
  std::optional<double> gpu_memory_utilization{};  // unset: 0.9
  bool enforce_eager = false;                      // decode without graphs

  // docs/parallel.md describes these. With several ranks, `threads` and `kv_memory` are each rank's.
  int64_t tensor_parallel_size = 1;
  std::vector<std::string> launcher{};  // such as {"mpirun", "--host", "a,b"}; empty: all ranks on this host

  std::optional<std::string> quantization{};  // "int8" rounds the weights as they are loaded
  std::optional<std::string> speculative{};   // "ngram" or "mtp" drafts tokens; the output is the same

  // On a GPU, the routed experts of the first so many layers stay in RAM. Unset: those that do not fit.
  std::optional<int64_t> n_cpu_moe{};
};

enum class FinishReason : uint8_t { none, stop, length, cancelled, error };

// Why a request failed: its KV cache fitted nowhere, it met a NaN or an infinity, or its constraints left no
// token.
enum class Failure : uint8_t { none, cache, non_finite, no_token };

// What one step did for one request. If it made several tokens, each has an update.
struct Update {
  RequestId request = 0;
  int64_t prompt_tokens_done = 0;  // cached ones included; never goes down
  int64_t cached_tokens = 0;       // prompt tokens that came from the prefix cache
  std::optional<Token> token;      // unset until the prompt is through
  Logprobs logprobs;               // for `token`, if they were asked for
  // One entry for each prompt token scored in this step. A request's updates cover all but its first token.
  std::vector<Logprobs> prompt_logprobs;
  FinishReason finish_reason = FinishReason::none;
  std::string error;  // why the request failed, if it did
  Failure failure = Failure::none;
  // [rows, heads, spans], if it was asked for: the fraction of each head's attention that went to each span.
  // The last row is that of the query which gave `token`, and any others are of the prompt.
  std::vector<float> attention{};
};

struct Completion {
  std::vector<Token> tokens;  // an end-of-text or stop token that ended it included
  std::vector<Logprobs> logprobs;
  std::vector<Logprobs> prompt_logprobs;
  int64_t cached_tokens = 0;
  FinishReason finish_reason = FinishReason::none;
};

struct ModelInfo {
  std::string model_type;
  int64_t vocab_size = 0;
  int64_t layers = 0;
  int64_t heads = 0;  // query heads
  int64_t max_model_len = 0;
  std::vector<Token> eos_tokens;
  int64_t weight_bytes = 0;    // in the formats that the kernels read
  std::string kv_cache_dtype;  // "float32", "16-bit", "12-bit", "fp8" or "int8"
  int64_t kv_bytes_per_token = 0;
  int64_t kv_capacity_tokens = 0;
  int threads = 0;
  std::string device;                // "cpu", or the name of a GPU
  int64_t tensor_parallel_size = 1;  // the bytes and threads above are one rank's
  std::optional<std::string> quantization{};
  // A GGUF file's types by their share of its bytes, such as "Q4_K 73%, Q6_K 27%". Empty for safetensors.
  std::string weight_types{};
  std::string device_reason{};  // why device "auto" chose as it did
  int64_t n_cpu_moe = 0;        // on a GPU, the first layers whose routed experts the CPU runs
};

struct Stats {
  int64_t kv_bytes_memory = 0;  // pages held by live requests or kept for reuse
  int64_t kv_bytes_device = 0;  // the same on a GPU; with offload, its slots
  int64_t kv_bytes_disk = 0;    // all that kv_dir holds
  int64_t pages_live = 0;       // held by live requests
  int64_t pages_total = 0;
  int64_t running = 0;
  int64_t waiting = 0;
  int64_t steps = 0;
  int64_t preemptions = 0;
  int64_t prompt_tokens = 0;  // cached ones included
  int64_t cached_tokens = 0;
  int64_t generated_tokens = 0;
  int64_t disk_bytes_read = 0;
  int64_t disk_bytes_written = 0;
  int64_t disk_damaged_entries = 0;  // each was a miss
  int64_t disk_failed_writes = 0;
  std::map<std::string, std::string> kernels;  // op family -> the kernel chosen for it
  int64_t drafted_tokens = 0;
  int64_t accepted_drafts = 0;
};

// The engine calls it between layers. Returning true, or throwing, abandons the step as if it had not begun.
using Interrupt = std::function<bool()>;

// One named value of a step, with a row for each of T tokens. It lasts as long as the hook's call.
struct Tap {
  std::string_view name;  // such as "layers.0.q_roped"
  Tensor value;           // f32 or i32 [T, ...]: a dense copy
  std::span<const RequestId> requests;
  std::span<const int32_t> positions;
  std::span<const Token> tokens;
};

// A hook runs on the thread that is stepping. To patch the pass, it changes the value in place and returns
// true. Throwing abandons the step.
using Hook = std::function<bool(const Tap&)>;

// A loaded model with its KV cache and queue. Every method may be called from any thread; steps run one at a
// time, on the thread that asks for them.
class Engine {
 public:
  // `model` is a folder or a GGUF file, of which any part will do. `interrupt` is asked only while ranks
  // start. If it returns true, this throws std::runtime_error.
  explicit Engine(const std::filesystem::path& model, const EngineOptions& options = {},
                  const Interrupt& interrupt = {});
  ~Engine();
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  // Queues a request, or throws std::invalid_argument if it is malformed or can never fit.
  RequestId submit(std::span<const Token> prompt, const SamplingParams& params = {});
  // Runs one batch and reports on each request in it.
  std::vector<Update> step(const Interrupt& interrupt = {});
  // Frees the request's pages; no update of it follows. An unknown or finished id is ignored.
  void cancel(RequestId request);
  // True if no request is unfinished and no update is left to report.
  bool idle() const;

  // These three step until their own request is done. Other requests advance alongside, and the next call of
  // step() returns their updates. If their own fails, they throw FileError for want of a KV cache, and
  // otherwise std::invalid_argument.

  // `on_update` streams the result; returning false from it cancels the request.
  Completion generate(std::span<const Token> prompt, const SamplingParams& params = {},
                      const std::function<bool(const Update&)>& on_update = {});
  // Returns row-major [rows, vocab_size] for the last `last` tokens, or for all. Empty if interrupted.
  std::vector<float> logits(std::span<const Token> tokens, std::optional<int64_t> last = {},
                            const Interrupt& interrupt = {});
  // Where the last `last` tokens look: row-major [last, layers, spans], the fraction of attention that goes
  // to each span, averaged over the heads. A span reaches from one of `starts` to the next. Empty if
  // interrupted.
  std::vector<float> attention_mass(std::span<const Token> tokens, std::span<const int32_t> starts,
                                    int64_t last = 1, const Interrupt& interrupt = {});

  // Returns the names that a pattern matches, in forward order; docs/inspecting.md describes both.
  std::vector<std::string> taps(std::string_view pattern = "*") const;
  // The hook sees every request from the next step on. While there is one, the prefix cache is not read.
  HookId add_hook(std::string_view pattern, Hook hook);
  // No call of the hook begins after this. An unknown id is ignored.
  void remove_hook(HookId hook);

  const ModelInfo& info() const;
  Stats stats() const;
  // Returns what has gone wrong with the disk tier since the last call, without failing a request.
  std::vector<std::string> take_warnings();

 private:
  friend struct EngineAccess;
  class Impl;
  explicit Engine(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

}  // namespace farspan
