#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "farspan/tensor.h"
#include "formats/weight.h"
#include "ops/attention.h"
#include "ops/device.h"
#include "ops/routing.h"
#include "ops/row_maths.h"

namespace farspan {

enum class Use : uint8_t {
  always,
  seldom,  // a routed expert
};

// A linear layer as a checkpoint holds it. The memory outlives the Matrix that is made from it.
struct MatrixSource {
  std::vector<Weight> parts;  // stacked along the output
  Tensor bias{};              // optional f32 [out]
  // Optional f32 [in]: the typical size of each input, such as the weight of the norm before it. A back end
  // that rounds balances the inputs better for it; see ops/balance.h.
  Tensor input_sizes{};
  // How its floats are to be held; see format_for. A back end in float32 holds every matrix so. Any back end
  // takes 16 bits where 12 would hurt, or where its kernels cannot read the parts' codes in place.
  WeightFormat format = WeightFormat::bits16;
  Activations activations = Activations::by_block_type;
  bool transposed = false;  // there is one part, and it is [in, out]
  Use use = Use::always;
  // If set, it is called with each range of rows that has been copied and is not read again. It is
  // thread-safe.
  std::function<void(const Tensor&)> done_with{};
};

class Backend;

// A linear layer in the form that one back end reads.
struct Matrix {
  virtual ~Matrix() = default;
  int64_t outputs = 0;
  int64_t inputs = 0;
  int64_t bytes = 0;  // how many a product reads
  // Set for an expert that stays in RAM beside a device: the back end that made it, and alone can run it.
  Backend* host = nullptr;
};

enum class Write : uint8_t { replace, add };

// Which channels of n pairs turn together: (i, i + n) or (2i, 2i + 1). `interleaved_back` undoes the latter.
enum class Rotation : uint8_t { half_split, interleaved, interleaved_back };

// down(silu(min(gate x, limit)) * clamp(up x, -limit, limit)), with the gate's rows stacked before those of
// up.
struct GatedMlp {
  std::unique_ptr<Matrix> gate_up;
  std::unique_ptr<Matrix> down;
  float limit = std::numeric_limits<float>::infinity();
};

class DeviceSampler;
class FusedOps;
class RecurrentOps;
class ThreadPool;

// The kernels of one device. Activations are f32 with a contiguous last axis; Ops has checked the shapes.
// An output row depends on its own input row alone, to the bit. One thread at a time may call in.
class Backend {
 public:
  virtual ~Backend() = default;

  // Op family -> the kernel that runs it, for a model whose matrices and tracks are mostly in these formats.
  virtual std::map<std::string, std::string> kernels(WeightFormat weights, CacheFormat cache) const = 0;

  // Returns null if ops run on the host. Otherwise each tensor that they are given lies in this device's
  // memory, except those of a MatrixSource.
  virtual Device* device() { return nullptr; }
  // Each returns null if the back end has none.
  virtual FusedOps* fused() { return nullptr; }
  virtual RecurrentOps* recurrent() { return nullptr; }
  virtual DeviceSampler* sampler() { return nullptr; }
  // The caller may use it between ops.
  virtual ThreadPool* thread_pool() { return nullptr; }

  virtual std::unique_ptr<Matrix> prepare(const MatrixSource& source) = 0;

  // out[t] = table[ids[t]]; the table [N, D] is any weight, or like `out` is i32. Blocks lie on the host.
  virtual void take_rows(const Weight& table, const Tensor& ids, const Tensor& out) = 0;
  // out = x, both [T, H, D] of any float format. On a device both may also be i32.
  virtual void convert(const Tensor& x, const Tensor& out) = 0;
  // x, out [T, H, D]; optional weight [D]. `out` may be `x`.
  virtual void rms_norm(const Tensor& x, const Tensor& weight, float eps, const Tensor& out) = 0;
  // x, out [T, D]; weight, bias [D]
  virtual void layer_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, float eps,
                          const Tensor& out) = 0;
  // x [T, G, in], out [T, G, out], with a matrix for each of the G.
  virtual void linear(const Tensor& x, std::span<const Matrix* const> matrices, const Tensor& out,
                      Write write) = 0;
  // x [T, 1, in], out [T, 1, out]. It need only compute the outputs in `wanted`, whose ranges ascend.
  virtual void partial_linear(const Tensor& x, const Matrix* matrix, std::span<const Interval> /*wanted*/,
                              const Tensor& out) {
    linear(x, {&matrix, 1}, out, Write::replace);
  }
  // out [T, 2, n]: scale * cos, then scale * sin, of the f32 products positions[t] * frequencies[i].
  virtual void rope_angles(const Tensor& positions, const Tensor& frequencies, float scale,
                           const Tensor& out) = 0;
  // x [T, H, 2n], in place.
  virtual void rope(const Tensor& x, const Tensor& angles, Rotation rotation) = 0;
  // x [T, H, D], in place: the orthonormal Walsh-Hadamard transform, in blocks of the largest power of two
  // that divides D.
  virtual void hadamard(const Tensor& x) = 0;
  // x [T, H, D], in place: it becomes what would be read after storing it in that coding.
  virtual void round_as(const Tensor& x, const Coding& coding) = 0;
  // Sets marks[t] (i32 [T]) to `mark` if it is 0 and x[t] holds a NaN or an infinity. x is [T, H, D].
  virtual void mark_non_finite(const Tensor& x, int32_t mark, const Tensor& marks) = 0;
  // out [T, D] += mlp(x)
  virtual void gated_mlp(const Tensor& x, const GatedMlp& mlp, const Tensor& out) = 0;
  // logits [T, E], optional bias [E]; see routing.h.
  virtual void choose_experts(const Tensor& logits, const Tensor& bias, const RouterOptions& options,
                              const Tensor& chosen) = 0;
  virtual void routing_weights(const Tensor& logits, const RouterOptions& options,
                               const Routing& routing) = 0;
  // out [T, D] += the weighted sum of each token's experts, in the routing's order. `experts` count from
  // routing.first_expert, and a choice of any other adds nothing.
  virtual void experts(const Tensor& x, std::span<const GatedMlp> experts, const Routing& routing,
                       const Tensor& out) = 0;

  // The weights of hyper-connections between n streams, from y [T, n * (n + 2)], base and three scales: n for
  // reading them, n for writing them, and a doubly stochastic [to, from]. With y [T, n], only the first.
  virtual void stream_weights(const Tensor& y, const Tensor& base, const Tensor& scales,
                              const StreamOptions& options, const Tensor& out) = 0;
  // out[t] = weights[t] x[t], with weights [T, m, n] and x [T, n, D]. `out` may be `x`.
  virtual void mix(const Tensor& weights, const Tensor& x, const Tensor& out, Write write) = 0;

  // Where a token ends a group of m, out [T, d] is a softmax-weighted sum, channel by channel, of the rows in
  // its range; elsewhere zeros. A row is [values | gates], and gets biases[row % m]. With biases [m, 2d]
  // groups overlap: a row gives its first d channels to the next group, and its last d to its own. The step's
  // own rows are `fresh` [T, row], and the earlier ones f32 RowPages.
  virtual void pool(const Tensor& fresh, const Source& earlier, const Tensor& biases, const Tensor& out) = 0;

  virtual PageRules page_rules() const = 0;
  // Stores keys [T, Hkv, D] and values [T, Hkv, Dv] as rows `rows` (i32 [T]) of their sequences, in order.
  // RowPages pass over a negative row, and take no values if those are part of the keys.
  virtual void write_rows(const Pages& pages, const Sequences& sequences, const Tensor& rows,
                          const Tensor& keys, const Tensor& values) = 0;
  // Reads the keys [T, Hkv, D] of rows `rows`; a negative row gives zeros. The pages have no balance.
  virtual void read_rows(const RowPages& pages, const Sequences& sequences, const Tensor& rows,
                         const Tensor& keys) = 0;

  virtual void clear(const Partial& partial) = 0;
  // Folds what queries [T, H, D] see of `source` into `partial`. Head h reads KV head h / (H / Hkv).
  virtual void attend(const Tensor& queries, const Source& source, float scale, const Partial& partial) = 0;
  // Folds in a finished result [T, H, Dv] with its log-sum-exp [T, H]. Either infinity means that it is
  // empty.
  virtual void merge(const Tensor& values, const Tensor& lse, const Partial& partial) = 0;
  // Normalises partial.values in place; an empty row becomes zeros. The optional `sink` [H] is a score with
  // no value. The optional `lse` [T, H] gets the natural log-sum-exp of the scores, without the sink.
  virtual void finish(const Partial& partial, const Tensor& sink, const Tensor& lse) = 0;

  virtual void clear(const TopK& topk) = 0;
  // Offers `topk` each row in the query's range, which must lie after all that it was offered before, with
  // the score sum_h weights[t, h] * relu(queries[t, h] . key). There is one KV head. Ties go to the lower
  // row. The keys of an index list are known by their order in it, not by their row.
  virtual void select_top_k(const Tensor& queries, const Tensor& weights, const Source& source,
                            const TopK& topk) = 0;
};

}  // namespace farspan
