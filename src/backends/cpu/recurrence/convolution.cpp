#include <algorithm>
#include <array>

#include "backends/cpu/recurrence/recurrence.h"
#include "ops/host_backend.h"

namespace farspan::cpu {
namespace {

// A task takes so many channels, so that its taps and its last inputs stay in the first-level cache.
constexpr int64_t kPieceChannels = 512;
constexpr std::array<float, kPieceChannels> kZeroInputs{};

}  // namespace

void convolve(Context& context, const Tensor& x, const Tensor& taps, const States& states,
              const Tensor& out) {
  const int64_t tokens = x.shape[0];
  const int64_t channels = x.shape[1];
  const int64_t kept = taps.shape[0] - 1;
  const int64_t pieces = ceil_div(channels, kPieceChannels);
  context.pool.for_each(pieces * tokens, 2 * kept * kPieceChannels, [&](int64_t item) {
    const int64_t token = item % tokens;
    const int64_t first = item / tokens * kPieceChannels;
    const int64_t width = std::min(kPieceChannels, channels - first);
    const int64_t sequence = sequence_of({states.query_starts, {}}, token);
    const StateMove& move = states.move(sequence);
    if (token + 2 < tokens) prefetch(x.at<float>(token + 2, first), width);

    std::array<const float*, kMaxTaps> rows{};
    for (int64_t j = 0; j <= kept; ++j) {
      const int64_t before = states.start(sequence) - (token - kept + j);
      const int64_t stored = (move.accepted + kept - before) * channels + first;
      rows[j] = before <= 0     ? x.at<float>(token - kept + j, first)
                : move.from < 0 ? kZeroInputs.data()
                                : states.slots.at<float>(move.from, stored);
    }
    context.table.recurrence.convolve(std::span(rows).first(kept + 1), taps.at<float>(0, first), channels,
                                      width, out.at<float>(token, first));

    const auto store_state = [&](float* slot) {
      for (int64_t j = 0; j < kept; ++j) std::copy_n(rows[j + 1], width, slot + j * channels + first);
    };
    const int64_t draft = token - (states.start(sequence + 1) - move.drafts);
    if (draft == -1) store_state(states.slots.at<float>(move.to));
    if (draft >= 0)
      std::copy_n(rows[kept], width, states.slots.at<float>(move.to, (kept + draft) * channels + first));
    if (const SlotId slot = *states.snapshots.at<SlotId>(token); slot >= 0)
      store_state(states.snapshot_slots.at<float>(slot));
  });
}

}  // namespace farspan::cpu
