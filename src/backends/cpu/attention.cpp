#include "backends/cpu/attention.h"

#include <algorithm>
#include <array>
#include <limits>
#include <numbers>
#include <span>
#include <utility>

#include "ops/host_backend.h"

namespace farspan::cpu {
namespace {

// A task has so many rows that reading a tile from memory hardly counts, and so few that their queries and
// sums stay in the second-level cache.
constexpr int64_t kTaskRows = 384;
constexpr int64_t kStreamingRows = 32;
// Rows are split by segment if they are more than one such share of a thread's work.
constexpr int64_t kSharesPerThread = 8;
constexpr int64_t kMostParkedBytes = int64_t{16} << 20;

BlockLayout layout_of(const TrackSpec& spec, const ProductKernels& kernels) {
  return {spec.key_width, spec.value_width, kernels.depth};
}

Word* block_of(const TrackPages& pages, const Sequences& sequences, const BlockLayout& layout,
               int64_t sequence, int64_t head, int64_t row) {
  const int64_t block = (head * pages.page_rows + row % pages.page_rows) / kBlockRows;
  return reinterpret_cast<Word*>(page_of(pages, sequences, sequence, row)) + block * layout.size();
}

KeyRange clipped(KeyRange range, int64_t begin, int64_t end) {
  return {static_cast<int32_t>(std::clamp<int64_t>(range.begin, begin, end)),
          static_cast<int32_t>(std::clamp<int64_t>(range.end, begin, end))};
}

int64_t cost_of(const AttentionTask& task) { return task.tokens * (task.keys.end - task.keys.begin); }

// One call of attend.
class Call {
 public:
  Call(Machine& machine, const Tensor& queries, const Source& source, float scale, const Partial& partial)
      : machine_(machine),
        queries_(queries),
        source_(source),
        partial_(partial),
        scale_(static_cast<float>(scale * std::numbers::log2e)),
        layout_(layout_of(source.pages.spec, machine.products)),
        group_(queries.shape[1] / source.pages.spec.heads),
        query_stride_(round_up(layout_.key_words(), kPadding)),
        value_stride_(round_up(layout_.value_width, kPanelColumns)) {}

  void list_tasks(std::vector<AttentionTask>& tasks) const {
    const int32_t* starts = source_.sequences.query_starts.at<int32_t>();
    const int64_t most_tokens = std::max<int64_t>(1, kTaskRows / group_);
    for (int64_t sequence = 0; sequence + 1 < source_.sequences.query_starts.shape[0]; ++sequence) {
      for (int64_t first = starts[sequence]; first < starts[sequence + 1]; first += most_tokens) {
        const int64_t tokens = std::min(most_tokens, starts[sequence + 1] - first);
        KeyRange keys{std::numeric_limits<int32_t>::max(), 0};
        for (int64_t token = first; token < first + tokens; ++token) {
          const KeyRange range = range_of(token);
          if (range.begin < range.end)
            keys = {std::min(keys.begin, range.begin), std::max(keys.end, range.end)};
        }
        for (int64_t head = 0; head < source_.pages.spec.heads && keys.begin < keys.end; ++head) {
          tasks.push_back({sequence, head, first, tokens, keys, {}});
        }
      }
    }
  }

  SoftmaxRows allocate_rows(int64_t tokens) const {
    Arena& scratch = machine_.scratch;
    const int64_t padded = round_up(tokens * group_, kPadding);
    return {scratch.array<float>(padded), scratch.array<float>(padded),
            scratch.array<float>(tokens * group_ * value_stride_), value_stride_};
  }
  int64_t bytes_of_rows(int64_t tokens) const {
    return tokens * group_ * value_stride_ * int64_t{sizeof(float)};
  }

  // Runs the tasks, then folds the parked ones in their order.
  void run(std::span<const AttentionTask> tasks) const {
    if (tasks.empty()) return;
    Arena& scratch = machine_.scratch;
    const int64_t tokens = std::ranges::max(tasks, {}, &AttentionTask::tokens).tokens;
    const int64_t rows = tokens * group_;
    auto* spaces = scratch.array<Workspace>(machine_.pool.threads());
    for (int worker = 0; worker < machine_.pool.threads(); ++worker) {
      spaces[worker] = {scratch.array<Word>(rows * query_stride_), scratch.array<float>(rows),
                        scratch.array<KeyRange>(rows), allocate_rows(tokens)};
    }
    // With few rows, memory sets the pace, and a task prefetches for the one after it.
    machine_.pool.run(std::ssize(tasks), rows <= kStreamingRows ? Deal::in_runs : Deal::in_order,
                      [&](int64_t task, int worker) {
                        run_task(tasks[task], tasks[std::min(task + 1, std::ssize(tasks) - 1)],
                                 spaces[worker]);
                      });

    // Tasks that share rows share a KV head, so heads fold side by side.
    const int64_t heads = source_.pages.spec.heads;
    machine_.pool.for_each(heads, std::ssize(tasks) / heads * rows * value_stride_, [&](int64_t head) {
      for (const AttentionTask& task : tasks) {
        if (task.kv_head == head && task.parked.values != nullptr) fold(task, task.parked);
      }
    });
  }

 private:
  struct Workspace {
    Word* queries;
    float* query_steps;
    KeyRange* ranges;
    SoftmaxRows segment;
  };
  using Blocks = std::array<const Word*, kTileBlocks>;

  KeyRange range_of(int64_t token) const {
    return {*source_.ranges.at<int32_t>(token, 0), *source_.ranges.at<int32_t>(token, 1)};
  }

  // Blocks outside the task's keys are never looked up: the nearest one inside stands in for them.
  Blocks blocks_of(const AttentionTask& task, int64_t tile_start) const {
    Blocks blocks{};
    for (int64_t i = 0; i < kTileBlocks; ++i) {
      const int64_t row =
          std::clamp<int64_t>(tile_start + i * kBlockRows, task.keys.begin, task.keys.end - 1);
      blocks[i] = block_of(source_.pages, source_.sequences, layout_, task.sequence, task.kv_head, row);
    }
    return blocks;
  }

  void run_task(const AttentionTask& task, const AttentionTask& following, const Workspace& space) const {
    const ProductKernels& kernels = machine_.products;
    const int64_t rows = task.tokens * group_;
    const Tensor& balance = source_.pages.spec.key_balance;
    const float* factors = balance && kernels.depth > 1 ? balance.at<float>(task.kv_head) : nullptr;
    for (int64_t row = 0; row < rows; ++row) {
      const float* query =
          queries_.at<float>(task.first_token + row / group_, task.kv_head * group_ + row % group_);
      space.query_steps[row] =
          kernels.round_left(query, layout_.key_width, factors, scale_, space.queries + row * query_stride_);
    }

    const bool parks = task.parked.values != nullptr;
    const SoftmaxRows& segment = parks ? task.parked : space.segment;
    const int64_t first_tile = task.keys.begin / kTileKeys * kTileKeys;
    Blocks next = blocks_of(task, first_tile);
    for (int64_t tile = first_tile; tile < task.keys.end; tile += kTileKeys) {
      if (tile == first_tile || tile % kSegmentKeys == 0) empty(segment, rows);
      for (int64_t token = 0; token < task.tokens; ++token) {
        const KeyRange seen = clipped(range_of(task.first_token + token), tile, tile + kTileKeys);
        const auto start = static_cast<int32_t>(tile);
        std::fill_n(space.ranges + token * group_, group_, KeyRange{seen.begin - start, seen.end - start});
      }
      const int64_t end = tile + kTileKeys;
      const Blocks blocks = std::exchange(
          next, end < task.keys.end ? blocks_of(task, end) : blocks_of(following, following.keys.begin));
      kernels.attend_tile({layout_, rows, space.queries, query_stride_, space.query_steps, space.ranges,
                           blocks.data(), next.data(), segment});
      if (!parks && (end >= task.keys.end || end % kSegmentKeys == 0)) fold(task, segment);
    }
  }

  static void empty(const SoftmaxRows& state, int64_t rows) {
    std::fill_n(state.max, round_up(rows, kPadding), -std::numeric_limits<float>::infinity());
    std::fill_n(state.sum, round_up(rows, kPadding), 0.0F);
    std::fill_n(state.values, rows * state.stride, 0.0F);
  }

  void fold(const AttentionTask& task, const SoftmaxRows& segment) const {
    for (int64_t token = task.first_token, row = 0; token < task.first_token + task.tokens; ++token) {
      for (int64_t head = task.kv_head * group_; head < (task.kv_head + 1) * group_; ++head, ++row) {
        machine_.table.rows.fold(
            {partial_.max.at<float>(token, head), partial_.sum.at<float>(token, head),
             partial_.values.at<float>(token, head)},
            {segment.max + row, segment.sum + row, segment.values + row * segment.stride},
            layout_.value_width);
      }
    }
  }

  Machine& machine_;
  const Tensor& queries_;
  const Source& source_;
  const Partial& partial_;
  float scale_;
  BlockLayout layout_;
  int64_t group_;  // query heads for each KV head
  int64_t query_stride_;
  int64_t value_stride_;
};

}  // namespace

int64_t Attention::page_bytes(const TrackSpec& spec, int64_t page_rows) const {
  return spec.heads * (page_rows / kBlockRows) * layout_of(spec, machine_.products).size() *
         int64_t{sizeof(Word)};
}

void Attention::write_rows(const TrackPages& pages, const Sequences& sequences, const Tensor& rows,
                           const Tensor& keys, const Tensor& values) {
  const TrackSpec& spec = pages.spec;
  const BlockLayout layout = layout_of(spec, machine_.products);
  const Arena::Scope scope(machine_.scratch);
  float* factors = nullptr;
  if (spec.key_balance && layout.depth > 1) {
    factors = machine_.scratch.array<float>(spec.heads * spec.key_width);
    for (int64_t i = 0; i < spec.heads * spec.key_width; ++i)
      factors[i] = 1 / spec.key_balance.at<float>()[i];
  }
  // Neighbouring rows share words, so a head is one thread's.
  machine_.pool.for_each(spec.heads, rows.shape[0] * (spec.key_width + spec.value_width), [&](int64_t head) {
    for_each_token(sequences, [&](int64_t sequence, int64_t token) {
      const int64_t row = *rows.at<int32_t>(token);
      machine_.products.write_row(layout, keys.at<float>(token, head),
                                  factors != nullptr ? factors + head * spec.key_width : nullptr,
                                  values.at<float>(token, head),
                                  block_of(pages, sequences, layout, sequence, head, row), row % kBlockRows);
    });
  });
}

void Attention::attend(const Tensor& queries, const Source& source, float scale, const Partial& partial) {
  const Call call(machine_, queries, source, scale, partial);
  whole_tasks_.clear();
  call.list_tasks(whole_tasks_);
  std::ranges::sort(whole_tasks_, std::greater(), cost_of);
  int64_t total_cost = 0;
  for (const AttentionTask& task : whole_tasks_) total_cost += cost_of(task);
  const int64_t threads = machine_.pool.threads();
  const int64_t share = threads == 1 ? total_cost : total_cost / (threads * kSharesPerThread);

  // Tasks run in waves, so that the results parked at any time take bounded memory.
  for (auto next = whole_tasks_.begin(); next != whole_tasks_.end();) {
    const Arena::Scope scope(machine_.scratch);
    wave_.clear();
    for (int64_t parked = 0; next != whole_tasks_.end() && parked < kMostParkedBytes;) {
      AttentionTask task = *next;
      const bool one_segment = task.keys.begin / kSegmentKeys == (task.keys.end - 1) / kSegmentKeys;
      const bool begun = next->parked.stride != 0;
      if (!begun && (one_segment || cost_of(task) <= share)) {
        wave_.push_back(*next++);
        continue;
      }
      task.keys = clipped(task.keys, 0, (task.keys.begin / kSegmentKeys + 1) * kSegmentKeys);
      task.parked = next->parked = call.allocate_rows(task.tokens);
      parked += call.bytes_of_rows(task.tokens);
      wave_.push_back(task);
      next->keys.begin = task.keys.end;
      if (one_segment) ++next;
    }
    call.run(wave_);
  }
}

void Attention::finish(const Partial& partial) {
  const int64_t width = partial.values.shape[2];
  const int64_t heads = partial.values.shape[1];
  machine_.pool.for_each(partial.values.shape[0], heads * width, [&](int64_t token) {
    for (int64_t head = 0; head < heads; ++head) {
      const float sum = *partial.sum.at<float>(token, head);
      float* values = partial.values.at<float>(token, head);
      if (sum == 0) {
        std::fill_n(values, width, 0.0F);
      } else {
        machine_.table.rows.scale(values, 1 / sum, width);
      }
    }
  });
}

}  // namespace farspan::cpu
