#include "ops/recurrence.h"

#include <array>
#include <functional>
#include <numeric>

#include "backends/harness.h"

namespace farspan::test {
namespace {

FARSPAN_KERNEL_SUITE(Recurrence);

// A recurrent op whose inputs for one token are a row of `width`.
struct RecurrentCase {
  std::string name;
  StateSpec state;
  int64_t width = 0;
  int64_t out_width = 0;
  std::function<void(Backend&, const Tensor& rows, const States&, const Tensor& out)> run;
  std::function<void(std::span<float>)> condition = [](std::span<float>) {};  // makes a row of noise valid
};

RecurrentCase convolution_case(Workbench& bench, int64_t taps, int64_t channels) {
  const Tensor weights = bench.normal({taps, channels});
  return {"convolution of " + std::to_string(channels), convolution_state(taps, channels), channels + 3,
          channels, [=](Backend& backend, const Tensor& rows, const States& states, const Tensor& out) {
            backend.recurrent()->convolve(rows.slice(1, 1, 1 + channels), weights, states, out);
          }};
}

// A row is [queries | keys | values | betas | log_decays].
RecurrentCase delta_case(int64_t key_heads, int64_t heads, int64_t key_width, int64_t width) {
  const int64_t keys = key_heads * key_width;
  const int64_t gates = 2 * keys + heads * width;
  const auto run = [=](Backend& backend, const Tensor& rows, const States& states, const Tensor& out) {
    backend.recurrent()->delta_rule(
        {rows.slice(1, 0, keys).split_last(key_width), rows.slice(1, keys, 2 * keys).split_last(key_width),
         rows.slice(1, 2 * keys, gates).split_last(width), rows.slice(1, gates, gates + heads),
         rows.slice(1, gates + heads, gates + 2 * heads)},
        states, out.split_last(width));
  };
  // The first head remembers every token, and the second now and then forgets all.
  const auto condition = [=](std::span<float> row) {
    for (int64_t head = 0; head < heads; ++head) {
      row[gates + head] = 1 / (1 + std::exp(row[gates + head]));
      float& decay = row[gates + heads + head];
      decay = head == 1 && decay > 1 ? -200 : -std::abs(decay) * (head == 0 ? 0.001F : 0.2F);
    }
  };
  return {"delta rule of " + std::to_string(key_width),
          delta_state(heads, key_width, width),
          gates + 2 * heads,
          heads * width,
          run,
          condition};
}

std::vector<RecurrentCase> recurrent_cases(Workbench& bench) {
  return {
      convolution_case(bench, 2, 1), convolution_case(bench, 4, 531), convolution_case(bench, kMaxTaps, 37),
      delta_case(1, 1, 2, 32),       delta_case(2, 6, 22, 96),        delta_case(1, 2, 128, 64)};
}

// One sequence's part of a step. Tokens are the indices of rows.
struct Turn {
  std::vector<int32_t> tokens;
  StateMove move;
  std::vector<SlotId> snapshots{};  // for its first tokens
};

std::vector<int32_t> tokens_from(int32_t begin, int32_t end) {
  std::vector<int32_t> tokens(end - begin);
  std::iota(tokens.begin(), tokens.end(), begin);
  return tokens;
}

// Rows of inputs, and slots that hold NaN until a step writes them. Each slot starts on a cache line.
class Stepper {
 public:
  static constexpr int32_t kTokens = 75;  // over two of the delta rule's blocks
  static constexpr int32_t kMaxDrafts = 4;

  Stepper(Workbench& bench, const RecurrentCase& op)
      : bench_(bench),
        op_(op),
        rows_(bench.normal({kTokens, op.width})),
        slots_(bench.filled({6, round_up(op.state.values + kMaxDrafts * op.state.draft_values, 16)}, NAN)) {
    for (int32_t token = 0; token < kTokens; ++token)
      op.condition({rows_.at<float>(token), static_cast<size_t>(op.width)});
  }

  Values step(Backend& backend, const std::vector<Turn>& turns) {
    Values rows;
    std::vector<int32_t> starts{0};
    std::vector<int32_t> moves;
    std::vector<SlotId> snapshots;
    for (const auto& [tokens, move, own_snapshots] : turns) {
      for (const int32_t token : tokens)
        rows.insert(rows.end(), rows_.at<float>(token), rows_.at<float>(token) + op_.width);
      starts.push_back(starts.back() + static_cast<int32_t>(tokens.size()));
      moves.insert(moves.end(), {move.from, move.accepted, move.to, move.drafts});
      snapshots.insert(snapshots.end(), own_snapshots.begin(), own_snapshots.end());
      snapshots.resize(starts.back(), -1);
    }
    const Tensor out = bench_.filled({starts.back(), op_.out_width}, NAN);
    op_.run(backend, Tensor::dense(rows.data(), DType::f32, {starts.back(), op_.width}),
            {slots_, bench_.integers(starts), bench_.integers(moves, {std::ssize(turns), 4}),
             bench_.integers(snapshots)},
            out);
    return values_of(out);
  }

  // Takes a new sequence through so many tokens, into slot 0.
  Values prefill(Backend& backend, int32_t tokens = kTokens) {
    return step(backend, {{tokens_from(0, tokens), {}}});
  }
  Values state(SlotId slot) const {
    return {slots_.at<float>(slot), slots_.at<float>(slot) + op_.state.values};
  }
  Values part(const Values& outputs, int32_t begin, int32_t end) const {
    return {outputs.begin() + begin * op_.out_width, outputs.begin() + end * op_.out_width};
  }

 private:
  Workbench& bench_;
  const RecurrentCase& op_;
  Tensor rows_;
  Tensor slots_;
};

TEST_P(Recurrence, OutputsAndStatesMatchTheReference) {
  for (const RecurrentCase& op : recurrent_cases(bench)) {
    Stepper stepper(bench, op);
    const Values expected = stepper.prefill(*reference);
    const Values state = stepper.state(0);
    const Values outputs = stepper.step(*tuned, {{tokens_from(0, Stepper::kTokens), {.to = 1}}});
    EXPECT_LT(relative_error(outputs, expected), 2e-6) << op.name;
    EXPECT_LT(relative_error(stepper.state(1), state), 2e-6) << op.name;
  }
}

TEST_P(Recurrence, ChunksThreadsAndOtherSequencesChangeNoBit) {
  const auto other = with_threads(3);
  for (const RecurrentCase& op : recurrent_cases(bench)) {
    Stepper stepper(bench, op);
    const Values whole = stepper.prefill(*tuned);
    SlotId slot = -1;
    int32_t begin = 0;
    for (const int32_t end : {1, 2, 4, 37, 38, 41, 73, Stepper::kTokens}) {
      const SlotId next = slot == 1 ? 2 : 1;
      const Values outputs =
          stepper.step(*other, {{{9, 8}, {.to = 3}}, {tokens_from(begin, end), {.from = slot, .to = next}}});
      EXPECT_TRUE(same_bits(stepper.part(outputs, 2, 2 + end - begin), stepper.part(whole, begin, end)))
          << op.name << " to " << end;
      slot = next;
      begin = end;
    }
    EXPECT_TRUE(same_bits(stepper.state(slot), stepper.state(0))) << op.name;
  }
}

TEST_P(Recurrence, AcceptedDraftsCountAndRejectedOnesLeaveNoTrace) {
  constexpr int32_t kLength = 30;
  // Steps alternate between whole heads and heads that many threads share, and read each other's drafts.
  const std::array backends{with_threads(1), with_threads(18)};
  for (const RecurrentCase& op : recurrent_cases(bench)) {
    Stepper stepper(bench, op);
    const Values whole = stepper.prefill(*tuned, kLength);
    StateMove move{.to = -1};
    int32_t begin = 0;
    // The drafts of each step, and how many of them are right.
    for (const auto& [drafts, right] : {std::pair{4, 4}, {4, 0}, {1, 1}, {3, 2}, {0, 0}, {4, 1}, {2, 2}}) {
      move = {move.to, move.accepted, move.to == 1 ? 2 : 1, drafts};
      const int32_t end = begin + 1 + right;
      std::vector<int32_t> tokens = tokens_from(begin, end);
      tokens.resize(1 + drafts, kLength);
      const Values outputs = stepper.step(*backends[move.to % 2], {{tokens, move}});
      EXPECT_TRUE(same_bits(stepper.part(outputs, 0, 1 + right), stepper.part(whole, begin, end)))
          << op.name << " to " << end;
      move.accepted = right;
      begin = end;
    }
    stepper.step(*tuned, {{tokens_from(begin, kLength), {move.to, move.accepted, 3}}});
    EXPECT_TRUE(same_bits(stepper.state(3), stepper.state(0))) << op.name;
  }
}

TEST_P(Recurrence, ASnapshotIsTheStateAfterItsTokenAndAStepSparesTheSlotThatItReads) {
  const std::vector<int32_t> lengths{3, 33, 40};
  for (const RecurrentCase& op : recurrent_cases(bench)) {
    Stepper stepper(bench, op);
    stepper.step(*tuned, {{{0, 1}, {.to = 1}}});
    const Values before = stepper.state(1);
    std::vector<SlotId> snapshots(38, -1);
    for (int32_t i = 0; i < 3; ++i) snapshots[lengths[i] - 3] = 3 + i;
    const Values outputs = stepper.step(*tuned, {{tokens_from(2, 40), {.from = 1, .to = 2}, snapshots}});
    EXPECT_TRUE(same_bits(stepper.state(1), before)) << op.name;
    EXPECT_TRUE(same_bits(outputs, stepper.part(stepper.prefill(*tuned, 40), 2, 40))) << op.name;
    for (int32_t i = 0; i < 3; ++i) {
      stepper.prefill(*tuned, lengths[i]);
      EXPECT_TRUE(same_bits(stepper.state(3 + i), stepper.state(0))) << op.name << " at " << lengths[i];
    }
  }
}

TEST_P(Recurrence, GatesMatchTheReference) {
  for (const int64_t width : {1, 37, 128}) {
    const Tensor x = bench.normal({3, 2, width});
    const Tensor gates = bench.normal({3, 2, 2 * width}, 10).slice(2, width, 2 * width);
    for (const Gate kind : {Gate::sigmoid, Gate::silu}) {
      const auto run = [&](Backend& backend) {
        const Tensor gated = bench.copy(x);
        backend.recurrent()->gate(gated, gates, kind);
        return values_of(gated);
      };
      EXPECT_LT(relative_error(run(*tuned), run(*reference)), 1e-6) << width;
    }
  }
}

}  // namespace
}  // namespace farspan::test
