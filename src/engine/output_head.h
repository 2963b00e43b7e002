#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "core/draw.h"
#include "engine/drafter.h"
#include "engine/hooks/watch.h"
#include "engine/loaded_model.h"
#include "ops/device_sampler.h"

namespace farspan {

// What a step gives at one position of one of its chunks.
struct LogitsRow {
  size_t chunk = 0;
  int64_t position = 0;
  std::span<const float> logits;  // empty for a model without its head
};

// The index of a chunk and a position in its sequence name a row. Only rank 0 calls these.
struct Readers {
  // It is given many rows at a time, in the order of the batch.
  std::function<void(std::span<const LogitsRow>)> logits{};
  // Where a device can sample, this is asked first. If it gives a draw, `drawn` is called in place of
  // `logits`.
  std::function<std::optional<Draw>(size_t, int64_t)> draw_at{};
  std::function<void(size_t, int64_t, Drawn)> drawn{};
  OutcomeReader outcome{};  // needed only by a model with a draft head
  // This comes after the step's last logits or draws. If it throws, the step is abandoned as any other is.
  std::function<void()> finished{};
};

// What a forward pass has left, or will leave, where the ops compute.
struct PassResult {
  Tensor state;  // [rows, width], or absent for a model without its head
  Tensor marks;  // i32 [rows]; see Pass::non_finite
  // The row of each of the batch's tokens. If this is empty, they are the first rows.
  std::vector<int32_t> rows{};

  int32_t row_of(int32_t token) const { return rows.empty() ? token : rows[token]; }
};

// Turns the final state of a step into what its readers want: logits, or tokens that the device draws. Logits
// come to the host only for a reader or a hook that asks for them, or to join the ranks' shards.
class OutputHead {
 public:
  // Ops that need the drawn tokens, and are queued before the host waits for those.
  struct Sequel {
    Tensor tokens{};  // i32, with room for each position that is read
    std::function<void()> queue{};
  };

  OutputHead(const LoadedModel& loaded, Ops& ops, ProcessGroup& process_group);

  bool samples_on_device() const { return sampler_ != nullptr; }
  // With a sequel, returns the tokens that it was queued with, or none if it was not.
  std::vector<Token> read(const StepPlan& plan, const PassResult& result, const Readers& readers,
                          const std::function<void()>& may_stop, const Watch& watch, const Sequel& sequel);

 private:
  const LoadedModel& loaded_;
  Ops& ops_;
  ProcessGroup& process_group_;
  DeviceSampler* sampler_;  // null if the host samples
};

}  // namespace farspan
