#include <algorithm>
#include <cmath>

#include "backends/cpu/recurrence/recurrence.h"

namespace farspan::cpu {
namespace {

// So many tokens pass through one strip of the state before the next strip has its turn.
constexpr int64_t kBlockTokens = 32;
// A smaller decay is lost in any sum, and would make subnormal products, which are slow.
constexpr float kMinLogDecay = -44;

// Takes one value head of one sequence through its accepted drafts, its tokens and its new drafts.
class HeadRecurrence {
 public:
  struct Shared {
    const KernelTable& table;
    const DeltaInputs& inputs;
    const States& states;
    const Tensor& out;
    int64_t heads = inputs.values.shape[1];
    int64_t key_width = inputs.keys.shape[2];
    int64_t width = inputs.values.shape[2];
    int64_t matrix = key_width * width;
    int64_t logged = key_width + width + 2;  // what a draft leaves, from the start of a row of DeltaBlock
    int64_t row = round_up(logged + key_width, kPadding);
    const float* key_scales = nullptr;  // [Dk]: they turn an RMS norm into that of the keys, and the queries
    const float* query_scales = nullptr;

    int64_t scratch_values() const { return round_up(matrix + kBlockTokens * row + width, kPadding); }
  };

  HeadRecurrence(const Shared& shared, int64_t sequence, int64_t head, float* scratch)
      : s_(shared),
        move_(shared.states.move(sequence)),
        head_(head),
        begin_(shared.states.start(sequence)),
        end_(shared.states.start(sequence + 1)),
        spare_(scratch),
        rows_(scratch + shared.matrix) {}

  void run() {
    const int64_t certain = end_ - move_.drafts;
    const float* from = move_.from >= 0 ? matrix_in(s_.states.slots, move_.from) : spare_;
    if (move_.from < 0) std::fill_n(spare_, s_.matrix, 0.0F);
    for (int64_t token = begin_ - move_.accepted; token < end_;) {
      const int64_t first = token;
      const int64_t stop = std::min(first + kBlockTokens, first < certain ? certain : end_);
      float* outputs[kBlockTokens];
      SlotId snapshot = -1;
      for (; token < stop && snapshot < 0; ++token) {
        float* row = rows_ + (token - first) * s_.row;
        token < begin_ ? read_draft(token, row) : read_token(token, row);
        if (token >= certain) std::copy_n(row, s_.logged, draft_in(move_.to, token - certain));
        outputs[token - first] =
            token < begin_ ? rows_ + kBlockTokens * s_.row : s_.out.at<float>(token, head_);
        if (token >= begin_) snapshot = *s_.states.snapshots.at<SlotId>(token);
      }
      float* to = first < certain ? matrix_in(s_.states.slots, move_.to) : spare_;
      const bool is_decode = end_ - begin_ + move_.accepted == 1 && snapshot < 0;
      const bool streams = is_decode && reinterpret_cast<uintptr_t>(to) % kLineBytes == 0;
      s_.table.recurrence.delta_rule(
          {s_.key_width, s_.width, token - first, rows_, s_.row, outputs, from, to, streams});
      if (snapshot >= 0) std::copy_n(to, s_.matrix, matrix_in(s_.states.snapshot_slots, snapshot));
      from = to;
    }
  }

 private:
  float* matrix_in(const Tensor& slots, SlotId slot) const {
    return slots.at<float>(slot, head_ * s_.matrix);
  }
  float* draft_in(SlotId slot, int64_t draft) const {
    return s_.states.slots.at<float>(slot, s_.heads * s_.matrix + (draft * s_.heads + head_) * s_.logged);
  }

  // Its output was given a step ago, so it needs no query.
  void read_draft(int64_t token, float* row) const {
    std::copy_n(draft_in(move_.from, token - (begin_ - move_.accepted)), s_.logged, row);
    std::fill_n(row + s_.logged, s_.key_width, 0.0F);
  }

  void read_token(int64_t token, float* row) const {
    const DeltaInputs& in = s_.inputs;
    const int64_t key_head = head_ / (s_.heads / in.keys.shape[1]);
    if (const int64_t later = token + 4; later < end_) {
      prefetch(in.keys.at<float>(later, key_head), s_.key_width);
      prefetch(in.queries.at<float>(later, key_head), s_.key_width);
      prefetch(in.values.at<float>(later, head_), s_.width);
    }
    const float eps = kDeltaEps / static_cast<float>(s_.key_width);
    s_.table.rows.rms_norm(in.keys.at<float>(token, key_head), s_.key_scales, eps, s_.key_width, row);
    std::copy_n(in.values.at<float>(token, head_), s_.width, row + s_.key_width);
    row[s_.logged - 2] = *in.betas.at<float>(token, head_);
    row[s_.logged - 1] = std::exp(std::max(*in.log_decays.at<float>(token, head_), kMinLogDecay));
    s_.table.rows.rms_norm(in.queries.at<float>(token, key_head), s_.query_scales, eps, s_.key_width,
                           row + s_.logged);
  }

  const Shared& s_;
  const StateMove& move_;
  int64_t head_;
  int64_t begin_;
  int64_t end_;
  float* spare_;  // a matrix that no slot keeps
  float* rows_;   // [kBlockTokens, row], and then an output that is dropped
};

}  // namespace

void delta_rule(Context& context, const DeltaInputs& inputs, const States& states, const Tensor& out) {
  const Arena::Scope scope(context.scratch);
  HeadRecurrence::Shared shared{context.table, inputs, states, out};
  const auto filled = [&](double value) {
    auto* values = context.scratch.array<float>(shared.key_width);
    std::fill_n(values, shared.key_width, static_cast<float>(value));
    return values;
  };
  shared.key_scales = filled(1 / std::sqrt(shared.key_width));
  shared.query_scales = filled(1 / static_cast<double>(shared.key_width));
  auto* scratch = context.scratch.array<float>(context.pool.threads() * shared.scratch_values());
  const int64_t sequences = states.sequences();
  context.pool.run(shared.heads * sequences, Schedule::in_ranges, [&](int64_t task, int worker) {
    HeadRecurrence(shared, task % sequences, task / sequences, scratch + worker * shared.scratch_values())
        .run();
  });
}

}  // namespace farspan::cpu
