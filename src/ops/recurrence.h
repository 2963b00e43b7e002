#pragma once

// The ops of linear attention. Each takes a sequence's tokens one by one, in prefill as in decode, so
// chunking changes no bit.

#include <cstdint>

#include "core/state.h"
#include "farspan/tensor.h"

namespace farspan {

// One state track, for the tokens of the present step.
struct States {
  Tensor slots;         // f32 [slots, values + drafts * draft_values]
  Tensor query_starts;  // i32 [S + 1]
  Tensor moves;         // i32 [S, 4]: each row is a StateMove
  Tensor snapshots;     // i32 [T], as in StateTable
  Tensor snapshot_slots = slots;

  // These three are for the host.
  int64_t sequences() const { return moves.shape[0]; }
  int64_t start(int64_t sequence) const { return *query_starts.at<int32_t>(sequence); }
  const StateMove& move(int64_t sequence) const { return *moves.at<StateMove>(sequence); }
};

constexpr int64_t kMaxTaps = 16;
// A convolution's state is its last `taps` - 1 inputs, oldest first. A draft leaves its input.
inline StateSpec convolution_state(int64_t taps, int64_t channels) {
  return {"convolution inputs", (taps - 1) * channels, channels};
}

// The delta rule's state is a matrix [Dk, Dv] for each value head. Its columns are independent, so it is
// stored in strips of them that fit the first-level cache: [Hv, Dv / kStateColumns, Dk, kStateColumns].
constexpr int64_t kStateColumns = 32;
// A draft leaves a key, a value, a beta and a decay for each value head.
inline StateSpec delta_state(int64_t heads, int64_t key_width, int64_t value_width) {
  return {"recurrent state", heads * key_width * value_width, heads * (key_width + value_width + 2)};
}

// Each key head serves Hv / Hk neighbouring value heads. Dk is even, and Dv a multiple of kStateColumns.
struct DeltaInputs {
  Tensor queries;     // [T, Hk, Dk]
  Tensor keys;        // [T, Hk, Dk]
  Tensor values;      // [T, Hv, Dv]
  Tensor betas;       // [T, Hv]
  Tensor log_decays;  // [T, Hv]
};

// It is added to the sum of squares of a query or a key.
constexpr float kDeltaEps = 1e-6F;

enum class Gate : uint8_t { sigmoid, silu };

class RecurrentOps {
 public:
  // out[t] = silu(sum over j of taps[j] * x[t - K + 1 + j]), channel by channel. x and out are [T, C], and
  // taps [K, C].
  virtual void convolve(const Tensor& x, const Tensor& taps, const States& states, const Tensor& out) = 0;
  // betas = sigmoid(b), and log_decays = -exp(a_log) * softplus(a + dt_bias). b and a are [T, Hk, Hv / Hk],
  // a_log and dt_bias [Hv], and the results [T, Hv].
  virtual void delta_gates(const Tensor& b, const Tensor& a, const Tensor& a_log, const Tensor& dt_bias,
                           const Tensor& betas, const Tensor& log_decays) = 0;
  // With k of length 1 and q of length 1 / sqrt(Dk), for each token: S = exp(log_decay) S; then
  // S += beta k (v - S' k)'; then out [T, Hv, Dv] = S' q.
  virtual void delta_rule(const DeltaInputs& inputs, const States& states, const Tensor& out) = 0;
  // x *= kind(gates), both [T, H, D].
  virtual void gate(const Tensor& x, const Tensor& gates, Gate kind) = 0;

 protected:
  ~RecurrentOps() = default;
};

}  // namespace farspan
