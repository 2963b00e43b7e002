#include <algorithm>

#include "backends/cpu/recurrence/recurrence.h"
#include "ops/host_backend.h"

namespace farspan::cpu {
namespace {

// With more tokens in a sequence, the barriers of the separate ops no longer count, and those ops can cut
// the work finer.
constexpr int64_t kMaxFusedTokens = 16;

}  // namespace

// A task takes one value head through all the steps. The heads of a group each convolve its query and key.
bool try_gated_delta(Context& context, const GatedDelta& layer, const States& inputs, const States& matrices,
                     const Tensor& out) {
  const int64_t tokens = out.shape[0];
  const int64_t heads = out.shape[1];
  const int64_t width = out.shape[2];
  const int64_t group = layer.b.shape[2];
  const int64_t keys = (layer.x.shape[1] - heads * width) / 2;
  const int64_t key_width = keys / layer.b.shape[1];
  const int64_t sequences = matrices.sequences();
  for (int64_t sequence = 0; sequence < sequences; ++sequence) {
    if (matrices.start(sequence + 1) - matrices.start(sequence) > kMaxFusedTokens) return false;
  }
  if (std::max(key_width, width) > kPieceChannels) return false;

  const Arena::Scope scope(context.scratch);
  // The inputs of each token and head have cache lines of their own.
  const int64_t used = 2 * key_width + width;
  const Tensor rows = context.scratch.tensor({tokens, heads, round_up(used + 2, kPadding)});
  const auto scalars = [&](int64_t at) {
    return Tensor{rows.address(0, 0, at), DType::f32, {tokens, heads}, {rows.strides[0], rows.strides[1]}};
  };
  const DeltaInputs own{rows.slice(2, 0, key_width), rows.slice(2, key_width, 2 * key_width),
                        rows.slice(2, 2 * key_width, used), scalars(used), scalars(used + 1)};
  const Convolution convolution{context.table, layer.x, layer.taps, inputs};
  const DeltaRule rule(context, own, matrices, out, 1);

  context.pool.run(heads * sequences, Schedule::in_ranges, [&](int64_t task, int worker) {
    const int64_t head = task / sequences;
    const int64_t sequence = task % sequences;
    const int64_t query = head / group * key_width;
    const int64_t value = 2 * keys + head * width;
    for (int64_t t = matrices.start(sequence); t < matrices.start(sequence + 1); ++t) {
      const bool stores = head % group == 0;
      convolution.run(t, {query, query + key_width}, own.queries.at<float>(t, head), stores);
      convolution.run(t, {keys + query, keys + query + key_width}, own.keys.at<float>(t, head), stores);
      convolution.run(t, {value, value + width}, own.values.at<float>(t, head));
      *own.betas.at<float>(t, head) = delta_beta(*layer.b.at<float>(t, head / group, head % group));
      *own.log_decays.at<float>(t, head) =
          delta_log_decay(*layer.a.at<float>(t, head / group, head % group), *layer.a_log.at<float>(head),
                          *layer.dt_bias.at<float>(head));
    }
    rule.run(sequence, head, 0, worker);
    for (int64_t t = matrices.start(sequence); t < matrices.start(sequence + 1); ++t) {
      float* row = out.at<float>(t, head);
      context.table.rows.rms_norm(row, layer.norm.weight.at<float>(), layer.norm.eps, width, row);
      context.table.recurrence.gate(row, layer.gates.at<float>(t, head), width, /*times_gate=*/true);
    }
  });
  return true;
}

}  // namespace farspan::cpu
