#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/request.h"

namespace farspan {

// Finds where the last `rows` of `length` tokens look, as Engine::attention_mass defines it. Each attends to
// each span once more, by itself, and the sum of that softmax is the span's weight. So no score is kept, and
// keys are read from whichever tier holds them.
class AttentionMass final : public Request {
 public:
  static constexpr int64_t kMostSpans = 512;

  // Refuses starts that do not rise from 0.
  AttentionMass(int64_t length, int64_t rows, int64_t layers, std::span<const int32_t> starts);

  int64_t first_output() const override { return length_ - rows_; }
  void prepare(Watch& watch, const Batch& batch, int64_t begin, int64_t end) override;
  void read(int64_t position, std::span<const float> logits, Sampler& sampler, Update& update) override;
  // Once it has finished.
  std::vector<float> take() { return std::move(shares_); }

 private:
  // One token's weights in one layer, over the parts so far.
  struct Tally {
    int64_t layer = -1;
    std::vector<double> log2_sums{};  // [spans, H]
  };

  int64_t spans() const { return std::ssize(starts_); }
  int64_t span_of(int64_t position) const;
  Partial attend_by_span(Ops& ops, const AttendedPart& part, int64_t token, int64_t position) const;
  void add(Tally& tally, const Partial& by_span, int64_t position);

  int64_t length_;
  int64_t rows_;
  int64_t layers_;
  std::vector<int32_t> starts_;
  std::vector<float> shares_;  // [rows, layers, spans]
};

}  // namespace farspan
