#pragma once

#include <span>
#include <utility>

#include "core/function_ref.h"
#include "ops/backend.h"
#include "ops/exchange.h"
#include "ops/fused_ops.h"
#include "ops/host_experts.h"
#include "ops/recurrence.h"
#include "platform/memory.h"

namespace farspan {

// The ops as a model writes them: shapes are checked here, once for all back ends, and results come from the
// arena. backend.h defines each op. A model's own weights, biases, tables and frequencies are given where the
// host holds them, and must last and stay the same as long as the back end.
class Ops {
 public:
  // With several ranks there is an exchange, which outlives it.
  explicit Ops(Backend& backend, Exchange* exchange = nullptr)
      : backend_(backend),
        exchange_(exchange),
        device_(backend.device()),
        fused_(backend.fused()),
        arena_(device_ != nullptr ? &device_->memory() : nullptr) {}

  // Returns null if results are in the host's memory. Otherwise HostCopy reads them.
  Device* device() const { return device_; }

  // The memory of results that are made within a scope is given back when the scope ends.
  [[nodiscard]] Arena::Scope scope() { return Arena::Scope(arena_); }
  // A copy of host integers that ops can read.
  Tensor integers(std::span<const int32_t> values, const Shape& shape);
  Tensor integers(std::span<const int32_t> values) { return integers(values, {std::ssize(values)}); }

  // take_rows reads a model's table on the host, and rows_of the result of an op.
  Tensor take_rows(const Weight& table, const Tensor& ids);
  Tensor rows_of(const Tensor& x, const Tensor& ids);
  // [T, D] -> [T, count, D]
  Tensor repeat(const Tensor& x, int64_t count);
  // Joins along the last axis of [T, D] or [T, H, D].
  Tensor concat(const Tensor& first, const Tensor& second);
  // Normalises over the last axis of [T, D] or [T, H, D].
  Tensor rms_norm(const Tensor& x, const Tensor& weight, float eps);
  Tensor layer_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, float eps);
  Tensor linear(const Tensor& x, const Matrix& matrix);
  // [T, G, in] -> [T, G, out]
  Tensor linear(const Tensor& x, std::span<const std::unique_ptr<Matrix>> by_group);
  // Outputs outside `wanted` may hold anything.
  Tensor partial_linear(const Tensor& x, const Matrix& matrix, std::span<const Interval> wanted);
  // sum += matrix x
  void add_linear(const Tensor& sum, const Tensor& x, const Matrix& matrix);
  Tensor rope_angles(const Tensor& positions, const Tensor& frequencies, float scale);
  // These three change [T, D] or [T, H, D] in place.
  void rope(const Tensor& x, const Tensor& angles, Rotation rotation);
  void hadamard(const Tensor& x);
  void round_as(const Tensor& x, const Coding& coding);
  // x is [T, D] or [T, H, D].
  void mark_non_finite(const Tensor& x, int32_t mark, const Tensor& marks);

  Tensor zeros(const Shape& shape);
  // `add` adds this rank's part to `sum` [T, D], which it must not read. Then all ranks have the whole.
  void add_over_ranks(const Tensor& sum, FunctionRef<void()> add);
  // x [T, D] becomes the sum of every rank's, in their order.
  void sum_over_ranks(const Tensor& x);
  void add_gated_mlp(const Tensor& sum, const Tensor& x, const GatedMlp& mlp);
  Tensor choose_experts(const Tensor& logits, const Tensor& bias, const RouterOptions& options);
  Routing routing_weights(const Tensor& logits, const Tensor& chosen, const RouterOptions& options);
  // Then adds the `shared` expert, if there is one, as a Mixture with `shared_routing`. Without that routing,
  // a device runs it while the CPU runs experts in RAM.
  void add_experts(const Tensor& sum, const Tensor& x, std::span<const GatedMlp> experts,
                   const Routing& routing, const GatedMlp* shared = nullptr,
                   const Routing& shared_routing = {});

  Tensor stream_weights(const Tensor& y, const Tensor& base, const Tensor& scales,
                        const StreamOptions& options);
  // weights [T, n], streams [T, n, D] -> their weighted sum [T, D]
  Tensor read_streams(const Tensor& weights, const Tensor& streams);
  // streams = carried [T, n, n] streams + weights [T, n] * x [T, D]
  void write_streams(const Tensor& streams, const Tensor& carried, const Tensor& weights, const Tensor& x);
  Tensor pool(const Tensor& fresh, const Source& earlier, const Tensor& biases, int64_t width);

  void write_rows(const Pages& pages, const Sequences& sequences, const Tensor& rows, const Tensor& keys,
                  const Tensor& values);
  Partial empty_partial(const Shape& shape);  // [T, H, Dv]
  void attend(const Tensor& queries, const Source& source, float scale, const Partial& partial);
  Tensor finish(const Partial& partial, const Tensor& sink = {});
  TopK empty_top_k(int64_t tokens, int64_t k);
  void select_top_k(const Tensor& queries, const Tensor& weights, const Source& source, const TopK& topk);

  // These are those of recurrence.h. The plan refuses a model that calls them on a back end that has none.
  Tensor convolve(const Tensor& x, const Tensor& taps, const States& states);
  // Returns the betas and the log-decays.
  std::pair<Tensor, Tensor> delta_gates(const Tensor& b, const Tensor& a, const Tensor& a_log,
                                        const Tensor& dt_bias);
  Tensor delta_rule(const DeltaInputs& inputs, const States& states);
  // Runs the same delta rule again, and returns its state [n, Hv, Dk * Dv] after each of n tokens.
  Tensor delta_states(const DeltaInputs& inputs, const States& states, std::span<const int32_t> tokens);
  void gate(const Tensor& x, const Tensor& gates, Gate kind);

  // These are those of fused_ops.h, and may be called only if `fuses`.
  bool fuses() const { return fused_ != nullptr; }
  bool has_ranks() const { return exchange_ != nullptr; }
  Tensor normed_linear(const Tensor& x, const Norm& norm, const Matrix& matrix);
  std::pair<Tensor, Tensor> normed_linears(const Tensor& x, const Norm& norm, const Matrix& first,
                                           const Matrix& second);
  // Returns nothing if the back end leaves the work to the separate ops.
  Tensor try_gated_delta(const GatedDelta& layer, const States& inputs, const States& matrices);
  void add_normed_mlp(const Tensor& x, const Norm& norm, const GatedMlp& mlp, const Marks& marks);
  void rotate_and_write(const Heads& heads, const Pages& pages, const Sequences& sequences,
                        const Tensor& rows);
  // [T, H, D] -> [T, H, Dv]
  Tensor attention(const Tensor& queries, const Source& source, float scale);

 private:
  Norm checked(const Norm& norm, int64_t width) const;
  Tensor constant(const Tensor& values) const {
    return device_ != nullptr ? device_->constant(values) : values;
  }
  void clear(const Tensor& x);
  void add_up(const Tensor& parts, const Tensor& sum);

  Backend& backend_;
  Exchange* exchange_;
  Device* device_;
  FusedOps* fused_;
  Arena arena_;
  HostExperts host_experts_{backend_};
  std::vector<const Matrix*> matrices_;
};

}  // namespace farspan
