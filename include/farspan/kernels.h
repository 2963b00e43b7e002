#pragma once

// The attention kernels, on the caller's memory. docs/kernels.md gives the formulas and the limits.
//
// Floats are float32, float16 or bfloat16, with any strides but a contiguous last axis. Integers are 32 or 64
// bits wide. Bad input throws std::invalid_argument, naming the argument, before anything is written.

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <variant>

#include "farspan/tensor.h"

struct CUstream_st;  // what a cudaStream_t points to

namespace farspan {

// FlashMLA's layouts, by the bytes that a row takes.
enum class Fp8Layout : uint16_t { v32 = 656, v4 = 584 };

// Rows of n channels in FP8, each worth its code times the scale of its group, and then r in a float format.
struct Fp8Pages {
  Tensor codes;   // u8 or e4m3 [P, B, n]
  Tensor rope;    // [P, B, r]
  Tensor scales;  // f32 [P, B], or f32 or e8m0 [P, B, groups]

  // `buffer` is u8, and either has a page at each index of its first axis or is dense.
  static Fp8Pages from_bytes(const Tensor& buffer, Fp8Layout layout, int64_t page_size);
  // Throws if the three do not fit together.
  void validate() const;
  // The width of the value in mla_attention is n, but all of a V4 row (448 + 64), as in FlashMLA.
  int64_t latent_width() const { return codes.shape[2] == 448 && rope.shape[2] == 64 ? 512 : codes.shape[2]; }
};

// P pages of B rows: floats [P, B, D] or [P, B, heads, D], or FP8.
using PagedRows = std::variant<Tensor, Fp8Pages>;

// S sequences, whose T new tokens are packed on the first axis of the queries.
struct PagedBatch {
  Tensor block_table;  // [S, n]; entries that no query needs may hold anything
  Tensor seq_lens;     // [S], the new tokens included
  Tensor query_lens;   // [S]
};

struct AttentionResult {
  Tensor out;    // [T, H, Dv], of any float format
  Tensor lse{};  // optional f32 [T, H]: the natural log-sum-exp of the scaled scores, without the sink
};

struct PagedAttentionArguments {
  Tensor q;        // [T, H, D]
  Tensor k_cache;  // [P, B, Hkv, D]
  Tensor v_cache;  // [P, B, Hkv, Dv]
  PagedBatch batch;
  std::optional<double> scale{};    // unset: 1 / sqrt(D)
  std::optional<int64_t> window{};  // a query sees at most so many keys, its own included
  Tensor sink{};                    // optional [H]: a score with no value
};

struct MlaAttentionArguments {
  Tensor q_nope;           // [T, H, 512]
  Tensor q_rope;           // [T, H, 64]
  PagedRows latent_cache;  // [P, B, 1, 512]
  Tensor rope_cache{};     // [P, B, 1, 64]; absent with Fp8Pages
  PagedBatch batch;
  double scale = 0;
  Tensor indices{};  // optional [T, K] or [T, 1, K]; -1 is unused
};

struct CompressedAttentionArguments {
  Tensor q;           // [T, H, D]
  PagedRows entries;  // one for each `ratio` tokens, through the batch's block table
  PagedRows window;   // one for each token
  Tensor window_table;
  PagedBatch batch;
  int64_t ratio = 0;
  std::optional<double> scale{};
  Tensor indices{};  // optional [T, K] or [T, 1, K], of entries
  int64_t window_size = 128;
  Tensor window_lens{};  // optional [S]: only so many of the latest tokens are in the window
  Tensor sink{};
};

struct IndexTopkArguments {
  Tensor q;          // [T, Hi, Di]
  Tensor weights;    // [T, Hi]
  Tensor key_cache;  // [P, B, Di]
  PagedBatch batch;
  int64_t ratio = 1;  // tokens for each key
};

struct KernelOptions {
  std::optional<int> threads{};  // unset: the physical cores that the process may use
};

struct CudaStream {
  int gpu = 0;
  CUstream_st* handle = nullptr;  // a cudaStream_t of that GPU; null is its default stream
};

// Owns the threads and the scratch memory. Calls from several threads take turns on each processor.
//
// A call with a `stream` queues its work there. Floats and results lie in that GPU's memory; lengths, tables
// and indices lie there or in the host's, which may change as soon as the call returns. If the GPU has no
// room for scratch memory, it throws std::bad_alloc. A call without a stream takes only the host's memory.
class Kernels {
 public:
  explicit Kernels(const KernelOptions& options = {});
  ~Kernels();
  Kernels(const Kernels&) = delete;
  Kernels& operator=(const Kernels&) = delete;

  void paged_attention(const PagedAttentionArguments& arguments, const AttentionResult& result,
                       const std::optional<CudaStream>& stream = {});
  void mla_attention(const MlaAttentionArguments& arguments, const AttentionResult& result,
                     const std::optional<CudaStream>& stream = {});
  void compressed_attention(const CompressedAttentionArguments& arguments, const AttentionResult& result,
                            const std::optional<CudaStream>& stream = {});
  // Joins results over different keys, which were computed without a sink.
  void merge(std::span<const AttentionResult> parts, const AttentionResult& result, const Tensor& sink = {},
             const std::optional<CudaStream>& stream = {});
  // out i32 [T, k]: each query's best k keys in ascending order, then -1.
  void index_topk(const IndexTopkArguments& arguments, const Tensor& out,
                  const std::optional<CudaStream>& stream = {});

  // Stores rows [T, D] or [T, heads, D] as the last of their sequences, whose lengths here count rows.
  void write_rows(const PagedRows& pages, const PagedBatch& batch, const Tensor& rows,
                  const std::optional<CudaStream>& stream = {});
  // out [N, D] or [N, heads, D] = the rows `indices` [N] of one sequence, whose pages are `block_table` [n].
  void gather(const PagedRows& pages, const Tensor& block_table, const Tensor& indices, const Tensor& out,
              const std::optional<CudaStream>& stream = {});

  int threads() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace farspan
