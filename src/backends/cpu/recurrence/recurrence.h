#pragma once

#include "backends/cpu/runtime/context.h"
#include "ops/fused_ops.h"

namespace farspan::cpu {

// RecurrentOps and FusedOps describe these.
void convolve(Context& context, const Tensor& x, const Tensor& taps, const States& states, const Tensor& out);
void delta_rule(Context& context, const DeltaInputs& inputs, const States& states, const Tensor& out);
bool try_gated_delta(Context& context, const GatedDelta& layer, const States& inputs, const States& matrices,
                     const Tensor& out);

// A convolution takes at most so many channels at once, so that its taps and its last inputs stay in the
// first-level cache.
constexpr int64_t kPieceChannels = 512;

// One call of convolve.
struct Convolution {
  // Computes some channels of one token. Exactly one call for each of them must store the state.
  void run(int64_t token, Interval channels, float* out, bool stores = true) const;

  const KernelTable& table;
  const Tensor& x;
  const Tensor& taps;
  const States& states;
};

// One call of delta_rule, whose memory is in the context's scratch. The columns of a head's state are
// independent, so a head may be cut into `parts`, of whole strips each.
struct DeltaRule {
  DeltaRule(Context& context, const DeltaInputs& of, const States& kept, const Tensor& into, int64_t cuts);
  void run(int64_t sequence, int64_t head, int64_t part, int worker) const;

  const KernelTable& table;
  const DeltaInputs& inputs;
  const States& states;
  const Tensor& out;
  int64_t parts;
  int64_t heads = inputs.values.shape[1];
  int64_t key_width = inputs.keys.shape[2];
  int64_t head_width = inputs.values.shape[2];
  int64_t width = head_width / parts;
  int64_t row = round_up(2 * key_width + width + 2, kPadding);  // the stride of a DeltaBlock's rows
  float* key_scales = nullptr;  // [Dk]: they turn an RMS norm into that of the keys, and the queries
  float* query_scales = nullptr;
  int64_t scratch_values = 0;  // for each worker
  float* scratch = nullptr;
};

}  // namespace farspan::cpu
