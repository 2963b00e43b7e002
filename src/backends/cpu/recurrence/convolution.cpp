#include <algorithm>
#include <array>

#include "backends/cpu/recurrence/recurrence.h"
#include "ops/host_backend.h"

namespace farspan::cpu {
namespace {

constexpr std::array<float, kPieceChannels> kZeroInputs{};

}  // namespace

void Convolution::run(int64_t token, Interval channels, float* out, bool stores) const {
  const int64_t all = x.shape[1];
  const int64_t kept = taps.shape[0] - 1;
  const int64_t first = channels.begin;
  const int64_t width = channels.size();
  const int64_t sequence = sequence_of({states.query_starts, {}}, token);
  const StateMove& move = states.move(sequence);
  if (token + 2 < x.shape[0]) prefetch(x.at<float>(token + 2, first), width);

  std::array<const float*, kMaxTaps> rows{};
  for (int64_t j = 0; j <= kept; ++j) {
    const int64_t before = states.start(sequence) - (token - kept + j);
    const int64_t stored = (move.accepted + kept - before) * all + first;
    rows[j] = before <= 0     ? x.at<float>(token - kept + j, first)
              : move.from < 0 ? kZeroInputs.data()
                              : states.slots.at<float>(move.from, stored);
  }
  table.recurrence.convolve(std::span(rows).first(kept + 1), taps.at<float>(0, first), all, width, out);
  if (!stores) return;

  const auto store_state = [&](float* slot) {
    for (int64_t j = 0; j < kept; ++j) std::copy_n(rows[j + 1], width, slot + j * all + first);
  };
  const int64_t draft = token - (states.start(sequence + 1) - move.drafts);
  if (draft == -1) store_state(states.slots.at<float>(move.to));
  if (draft >= 0)
    std::copy_n(rows[kept], width, states.slots.at<float>(move.to, (kept + draft) * all + first));
  if (const SlotId slot = *states.snapshots.at<SlotId>(token); slot >= 0)
    store_state(states.snapshot_slots.at<float>(slot));
}

void convolve(Context& context, const Tensor& x, const Tensor& taps, const States& states,
              const Tensor& out) {
  const Convolution convolution{context.table, x, taps, states};
  const int64_t tokens = x.shape[0];
  const int64_t pieces = ceil_div(x.shape[1], kPieceChannels);
  context.pool.for_each(pieces * tokens, 2 * (taps.shape[0] - 1) * kPieceChannels, [&](int64_t item) {
    const int64_t first = item / tokens * kPieceChannels;
    convolution.run(item % tokens, {first, std::min(first + kPieceChannels, x.shape[1])},
                    out.at<float>(item % tokens, first));
  });
}

}  // namespace farspan::cpu
