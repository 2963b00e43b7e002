#include <algorithm>
#include <cmath>

#include "backends/cpu/recurrence/recurrence.h"

namespace farspan::cpu {
namespace {

// So many tokens pass through one strip of the state before the next strip has its turn.
constexpr int64_t kBlockTokens = 32;
// A smaller decay is lost in any sum, and would make subnormal products, which are slow.
constexpr float kMinLogDecay = -44;

// Takes one part of a value head of one sequence through its accepted drafts, its tokens and its new drafts.
class HeadRecurrence {
 public:
  HeadRecurrence(const DeltaRule& shared, int64_t sequence, int64_t head, int64_t part, float* scratch)
      : s_(shared),
        move_(shared.states.move(sequence)),
        head_(head),
        column_(part * shared.width),
        matrix_(shared.key_width * shared.width),
        begin_(shared.states.start(sequence)),
        end_(shared.states.start(sequence + 1)),
        spare_(scratch),
        rows_(scratch + matrix_) {}

  void run() {
    const int64_t certain = end_ - move_.drafts;
    const float* from = move_.from >= 0 ? matrix_in(s_.states.slots, move_.from) : spare_;
    if (move_.from < 0) std::fill_n(spare_, matrix_, 0.0F);
    for (int64_t token = begin_ - move_.accepted; token < end_;) {
      const int64_t first = token;
      const int64_t stop = std::min(first + kBlockTokens, first < certain ? certain : end_);
      float* outputs[kBlockTokens];
      SlotId snapshot = -1;
      for (; token < stop && snapshot < 0; ++token) {
        float* row = rows_ + (token - first) * s_.row;
        token < begin_ ? read_draft(token, row) : read_token(token, row);
        if (token >= certain) write_draft(row, draft_in(move_.to, token - certain));
        outputs[token - first] =
            token < begin_ ? rows_ + kBlockTokens * s_.row : s_.out.at<float>(token, head_, column_);
        if (token >= begin_) snapshot = *s_.states.snapshots.at<SlotId>(token);
      }
      float* to = first < certain ? matrix_in(s_.states.slots, move_.to) : spare_;
      const bool is_decode = end_ - begin_ + move_.accepted == 1 && snapshot < 0;
      const bool streams = is_decode && reinterpret_cast<uintptr_t>(to) % kLineBytes == 0;
      s_.table.recurrence.delta_rule(
          {s_.key_width, s_.width, token - first, rows_, s_.row, outputs, from, to, streams});
      if (snapshot >= 0) std::copy_n(to, matrix_, matrix_in(s_.states.snapshot_slots, snapshot));
      from = to;
    }
  }

 private:
  float* matrix_in(const Tensor& slots, SlotId slot) const {
    return slots.at<float>(slot, (head_ * s_.head_width + column_) * s_.key_width);
  }
  // A draft leaves a key, the whole head's value, a beta and a decay.
  float* draft_in(SlotId slot, int64_t draft) const {
    const int64_t logged = s_.key_width + s_.head_width + 2;
    return s_.states.slots.at<float>(
        slot, s_.heads * s_.key_width * s_.head_width + (draft * s_.heads + head_) * logged);
  }
  float* gates_in(float* row) const { return row + s_.key_width + s_.width; }

  void write_draft(float* row, float* draft) const {
    std::copy_n(row + s_.key_width, s_.width, draft + s_.key_width + column_);
    if (column_ > 0) return;
    std::copy_n(row, s_.key_width, draft);
    std::copy_n(gates_in(row), 2, draft + s_.key_width + s_.head_width);
  }

  // Its output was given a step ago, so it needs no query.
  void read_draft(int64_t token, float* row) const {
    const float* draft = draft_in(move_.from, token - (begin_ - move_.accepted));
    std::copy_n(draft, s_.key_width, row);
    std::copy_n(draft + s_.key_width + column_, s_.width, row + s_.key_width);
    std::copy_n(draft + s_.key_width + s_.head_width, 2, gates_in(row));
    std::fill_n(gates_in(row) + 2, s_.key_width, 0.0F);
  }

  void read_token(int64_t token, float* row) const {
    const DeltaInputs& in = s_.inputs;
    const int64_t key_head = head_ / (s_.heads / in.keys.shape[1]);
    if (const int64_t later = token + 4; later < end_) {
      prefetch(in.keys.at<float>(later, key_head), s_.key_width);
      prefetch(in.queries.at<float>(later, key_head), s_.key_width);
      prefetch(in.values.at<float>(later, head_, column_), s_.width);
    }
    const float eps = kDeltaEps / static_cast<float>(s_.key_width);
    s_.table.rows.rms_norm(in.keys.at<float>(token, key_head), s_.key_scales, eps, s_.key_width, row);
    std::copy_n(in.values.at<float>(token, head_, column_), s_.width, row + s_.key_width);
    gates_in(row)[0] = *in.betas.at<float>(token, head_);
    gates_in(row)[1] = std::exp(std::max(*in.log_decays.at<float>(token, head_), kMinLogDecay));
    s_.table.rows.rms_norm(in.queries.at<float>(token, key_head), s_.query_scales, eps, s_.key_width,
                           gates_in(row) + 2);
  }

  const DeltaRule& s_;
  const StateMove& move_;
  int64_t head_;
  int64_t column_;
  int64_t matrix_;  // the values of this part's state
  int64_t begin_;
  int64_t end_;
  float* spare_;  // a matrix that no slot keeps
  float* rows_;   // [kBlockTokens, row], and then an output that is dropped
};

// Each part normalises the queries and keys again, which takes about so much of a whole head's time.
constexpr double kPartOverhead = 0.08;

// Returns into how many parts heads are best cut.
int64_t parts_for(int64_t heads, int64_t strips, int64_t threads) {
  const auto time = [&](int64_t parts) {
    return static_cast<double>(ceil_div(heads * parts, threads)) *
           (1 / static_cast<double>(parts) + kPartOverhead);
  };
  int64_t best = 1;
  for (int64_t parts = 2; parts <= strips; ++parts) {
    if (strips % parts == 0 && time(parts) < time(best)) best = parts;
  }
  return best;
}

}  // namespace

DeltaRule::DeltaRule(Context& context, const DeltaInputs& of, const States& kept, const Tensor& into,
                     int64_t cuts)
    : table(context.table),
      inputs(of),
      states(kept),
      out(into),
      parts(cuts),
      key_scales(context.scratch.array<float>(key_width)),
      query_scales(context.scratch.array<float>(key_width)),
      scratch_values(round_up(key_width * width + kBlockTokens * row + width, kPadding)),
      scratch(context.scratch.array<float>(context.pool.threads() * scratch_values)) {
  std::fill_n(key_scales, key_width, static_cast<float>(1 / std::sqrt(key_width)));
  std::fill_n(query_scales, key_width, static_cast<float>(1 / static_cast<double>(key_width)));
}

void DeltaRule::run(int64_t sequence, int64_t head, int64_t part, int worker) const {
  HeadRecurrence(*this, sequence, head, part, scratch + worker * scratch_values).run();
}

void delta_rule(Context& context, const DeltaInputs& inputs, const States& states, const Tensor& out) {
  const Arena::Scope scope(context.scratch);
  const int64_t sequences = states.sequences();
  const int64_t heads = inputs.values.shape[1];
  // Beside a prompt, decodes are next to nothing.
  const int64_t busy = inputs.values.shape[0] > 2 * sequences ? heads : heads * sequences;
  const int64_t parts = parts_for(busy, inputs.values.shape[2] / kStateColumns, context.pool.threads());
  const DeltaRule rule(context, inputs, states, out, parts);
  context.pool.run(heads * parts * sequences, Schedule::in_ranges, [&](int64_t task, int worker) {
    rule.run(task % sequences, task / sequences / parts, task / sequences % parts, worker);
  });
}

}  // namespace farspan::cpu
