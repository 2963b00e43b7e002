#pragma once

// Fills a deep KV cache in seconds, for benchmarks that cannot wait for a prefill.

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <optional>
#include <random>
#include <span>
#include <vector>

#include "core/error.h"
#include "engine/runner.h"
#include "scheduler/scheduler.h"

namespace farspan::bench {

// Rows of normal noise. Each starts one value after the last in a single series, so that no two are alike,
// which would make an indexer's scores tie.
class MadeUpRows {
 public:
  MadeUpRows(std::span<const TrackSpec> tracks, int64_t positions, uint64_t seed) {
    int64_t widest = 0;
    for (const TrackSpec& spec : tracks)
      widest = std::max(widest, spec.heads * (spec.key_width + spec.value_width));
    noise_.resize(positions + widest);
    std::mt19937_64 random(seed);
    std::normal_distribution<float> normal;
    std::ranges::generate(noise_, [&] { return normal(random); });
  }

  // The chunk is the whole step.
  void append_to(const TrackHandle& track, const Chunk& chunk) const {
    const TrackSpec& spec = track.spec();
    const auto rows = [&](int64_t skipped, int64_t width) {
      Tensor all = Tensor::dense(&noise_[chunk.begin + skipped], DType::f32,
                                 {chunk.end - chunk.begin, spec.heads, width});
      all.strides[0] = 1;
      return all;
    };
    const bool has_values = spec.value_width > 0 && !spec.value_in_key;
    track.append(rows(0, spec.key_width),
                 has_values ? rows(spec.heads * spec.key_width, spec.value_width) : Tensor{});
  }

 private:
  std::vector<float> noise_;
};

// Writes each slot that the step would, so that it takes its memory. The step has one sequence.
inline void make_up_state(const States& states) {
  const auto fill = [&](SlotId slot) {
    if (slot >= 0) std::fill_n(states.slots.at<float>(slot), states.slots.shape[1], 0.01F);
  };
  fill(states.move(0).to);
  std::for_each_n(states.snapshots.at<SlotId>(), states.snapshots.shape[0], fill);
}

// Adds a sequence and takes it through its prompt, with made-up rows and states in place of the model's.
// It then waits for `extend`. No other sequence may have a token to compute. The scheduler learns
// the speed of these steps, so its next ones are too large. It stops after the step that reaches `until`.
inline void fill_cache(Runner& runner, Scheduler& scheduler, SequenceId id, std::span<const int32_t> tokens,
                       std::optional<int64_t> until = {}) {
  const int64_t length = std::ssize(tokens);
  const MadeUpRows rows(runner.model().spec().tracks, length, id);
  scheduler.add(id, tokens, length - 1);
  for (int64_t filled = 0; filled < until.value_or(length);) {
    const auto start = std::chrono::steady_clock::now();
    const StepPlan plan = scheduler.plan();
    require(!plan.chunks.empty(), "the cache has no room for {} tokens", length);
    FARSPAN_INVARIANT(plan.chunks.size() == 1 && plan.chunks[0].sequence == id);
    runner.pass(plan, [&](Pass& pass) {
      for (const TrackHandle& track : pass.tracks) rows.append_to(track, plan.chunks[0]);
      std::ranges::for_each(pass.states, make_up_state);
    });
    scheduler.complete(plan, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    filled = plan.chunks[0].end;
  }
}

// Goes on from a filled sequence, whose first `filled` tokens these are. Only a decode can take more pages,
// so a longer step starts over from the prefix cache, and `filled` must be a multiple of its reuse unit.
inline void extend(Scheduler& scheduler, SequenceId id, std::span<const int32_t> tokens, int64_t filled) {
  if (std::ssize(tokens) == filled + 1) return scheduler.append(id, tokens.back());
  scheduler.remove(id);
  require(scheduler.page_manager().match({tokens}) == filled, "the cache cannot go on from {} tokens",
          filled);
  scheduler.add(id, tokens, std::ssize(tokens) - 1);
}

}  // namespace farspan::bench
