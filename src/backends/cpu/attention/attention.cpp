#include "backends/cpu/attention/attention.h"

#include <algorithm>
#include <limits>
#include <memory>
#include <numbers>
#include <span>
#include <tuple>

namespace farspan::cpu {
namespace {

// A task has so many rows that reading a tile from memory hardly counts, and so few that their queries and
// sums stay in the second-level cache.
constexpr int64_t kMaxTaskRows = 480;
// Where threads are many, tasks shrink in units of a row block. Row pages are packed anew for each task, so
// theirs stay larger.
constexpr int64_t kTaskRowsUnit = 48;
constexpr int64_t kMinPackingRows = 144;
// So many rows times keys take about as long as a job's start and end.
constexpr int64_t kMinTaskCost = 256;
// Attention with no more query rows than this is bound by memory.
constexpr int64_t kStreamingRows = 32;
// A task is split by segment if it costs more than a thread's work divided by this.
constexpr int64_t kSpansPerThread = 8;
// With fewer segments than this for each thread, decodes are split by tile.
constexpr int64_t kMinSegmentsPerThread = 3;
constexpr int64_t kMaxParkedBytes = int64_t{16} << 20;

KeyRange clipped(KeyRange range, int64_t begin, int64_t end) {
  return {static_cast<int32_t>(std::clamp<int64_t>(range.begin, begin, end)),
          static_cast<int32_t>(std::clamp<int64_t>(range.end, begin, end))};
}

// Tasks are split into pieces of so many keys, which are segments or tiles.
int64_t pieces_of(const AttentionTask& task, int64_t keys) {
  return ceil_div(task.span.keys.end, keys) - task.span.keys.begin / keys;
}

int64_t pieces_of(std::span<const AttentionTask> tasks, int64_t keys) {
  int64_t pieces = 0;
  for (const AttentionTask& task : tasks) pieces += pieces_of(task, keys);
  return pieces;
}

// Where pieces are too few to go round, several threads share the heads of each.
struct Sharing {
  int64_t piece_keys;
  int64_t threads;  // for each piece
};

int64_t parts_of(const AttentionTask& task, Sharing sharing) {
  if (task.streamed_heads > 0) return 1;
  return std::min(
      {sharing.threads, task.cost() / pieces_of(task, sharing.piece_keys) / kMinTaskCost, task.heads});
}

void split_heads(std::vector<AttentionTask>& tasks, Sharing sharing) {
  for (size_t i = 0, count = tasks.size(); i < count; ++i) {
    const AttentionTask whole = tasks[i];
    const int64_t parts = parts_of(whole, sharing);
    for (int64_t part = 0; part < parts; ++part) {
      AttentionTask& task = part == 0 ? tasks[i] : tasks.emplace_back(whole);
      task.first_head = whole.first_head + whole.heads * part / parts;
      task.heads = whole.first_head + whole.heads * (part + 1) / parts - task.first_head;
    }
  }
}

// One call of attend.
class Call {
 public:
  Call(Context& context, const Tensor& queries, const Source& source, float scale, const Partial& partial)
      : context_(context),
        queries_(queries),
        source_(source),
        partial_(partial),
        spec_(spec_of(source.pages)),
        scale_(static_cast<float>(scale * std::numbers::log2e)),
        codec_(context.codec_for(source)),
        layout_(layout_of(spec_, codec_)),
        query_stride_(round_up(layout_.query_words, kPadding)),
        value_stride_(round_up(layout_.value_width, kPanelColumns)) {}

  void list_tasks(std::vector<AttentionTask>& tasks) const {
    const int32_t* starts = source_.sequences.query_starts.at<int32_t>();
    const int64_t group = queries_.shape[1] / spec_.heads;
    const int64_t max_tokens = source_.indices ? 1 : std::max<int64_t>(1, task_rows() / group);
    for (int64_t sequence = 0; sequence + 1 < source_.sequences.query_starts.shape[0]; ++sequence) {
      for (int64_t first = starts[sequence]; first < starts[sequence + 1]; first += max_tokens) {
        const int64_t tokens = std::min(max_tokens, starts[sequence + 1] - first);
        const KeyRange keys = keys_of(source_, first, tokens);
        const bool streams = can_stream(source_, codec_, tokens * group);
        // Memory is slow to give one head of each row. A task's rows are by token, so only one can have more.
        const int64_t together =
            streams && tokens == 1 ? std::min(kMaxStreamedHeads, kRowBlockRows / group) : 1;
        for (int64_t head = 0; head < spec_.heads && keys.begin < keys.end; head += together) {
          const int64_t kv_heads = std::min(together, spec_.heads - head);
          if (!is_wanted(head * group, (head + kv_heads) * group)) continue;
          tasks.push_back({{sequence, head, keys, first},
                           tokens,
                           head * group,
                           kv_heads * group,
                           streams ? kv_heads : 0});
        }
      }
    }
  }

  // The heads of a row lie side by side, so they are best read one segment at a time.
  bool streams_rows(const AttentionTask& task) const {
    return std::holds_alternative<RowPages>(source_.pages) && spec_.heads > 1 &&
           task.rows() <= kStreamingRows;
  }

  SoftmaxRows allocate_rows(int64_t rows) const {
    Arena& scratch = context_.scratch;
    const int64_t padded = round_up(rows, kPadding);
    return {scratch.array<float>(padded), scratch.array<float>(padded),
            scratch.array<float>(rows * value_stride_), value_stride_};
  }
  int64_t bytes_of_rows(int64_t rows) const { return rows * value_stride_ * int64_t{sizeof(float)}; }

  // Packs the row pages of the tasks that will be split by head, once and with all the threads.
  void pack_shared_rows(std::span<AttentionTask> tasks, Sharing sharing) const {
    struct Run {
      KeySpan span;
      int64_t begin;
      int64_t end;
    };
    const auto blocks_of = [&](const AttentionTask& task) -> int64_t {
      const KeyRange keys = task.span.keys;
      return parts_of(task, sharing) > 1 ? ceil_div(keys.end, kBlockRows) - keys.begin / kBlockRows : 0;
    };
    int64_t blocks = 0;
    for (const AttentionTask& task : tasks) blocks += blocks_of(task);
    if (blocks == 0 || !std::holds_alternative<RowPages>(source_.pages)) return;

    Arena& scratch = context_.scratch;
    const int threads = context_.pool.threads();
    const int64_t run_keys = std::min(kTileBlocks, ceil_div(blocks, threads)) * kBlockRows;
    auto* const runs = scratch.array<Run>(blocks);
    int64_t count = 0;
    for (AttentionTask& task : tasks) {
      KeySpan& span = task.span;
      if (blocks_of(task) == 0) continue;
      span.packed = scratch.array<Word>(blocks_of(task) * layout_.size);
      span.packed_from = span.keys.begin / kBlockRows * kBlockRows;
      const int64_t end = round_up(span.keys.end, kBlockRows);
      for (int64_t begin = span.packed_from; begin < end; begin += run_keys)
        runs[count++] = {span, begin, std::min(begin + run_keys, end)};
    }
    const Arena::Scope scope(scratch);
    auto* const readers = scratch.array<KeyTiles>(threads);
    for (int worker = 0; worker < threads; ++worker)
      std::construct_at(readers + worker, context_, source_, layout_);
    context_.pool.run(count, Schedule::in_ranges, [&](int64_t index, int worker) {
      const auto& [span, begin, end] = runs[index];
      readers[worker].start(span, span);
      readers[worker].pack(begin, end, span.packed + (begin - span.packed_from) / kBlockRows * layout_.size);
    });
  }

  // Runs the tasks, then folds the parked ones in their order.
  void run(std::span<const AttentionTask> tasks) const {
    Arena& scratch = context_.scratch;
    const int64_t rows = std::ranges::max(tasks, {}, &AttentionTask::rows).rows();
    auto* spaces = scratch.array<Workspace>(context_.pool.threads());
    for (int worker = 0; worker < context_.pool.threads(); ++worker) {
      std::construct_at(
          spaces + worker,
          Workspace{KeyTiles(context_, source_, layout_), scratch.array<Word>(rows * query_stride_),
                    scratch.array<float>(rows), scratch.array<KeyRange>(rows), allocate_rows(rows)});
    }
    context_.pool.run(std::ssize(tasks), rows <= kStreamingRows ? Schedule::in_ranges : Schedule::in_order,
                      [&](int64_t task, int worker) {
                        spaces[worker].tiles.start(tasks[task].span,
                                                   tasks[std::min(task + 1, std::ssize(tasks) - 1)].span);
                        run_task(tasks[task], spaces[worker]);
                      });

    int64_t parked_rows = 0;
    for (const AttentionTask& task : tasks) parked_rows += task.parked.values != nullptr ? task.rows() : 0;
    if (parked_rows == 0) return;
    const int64_t heads = queries_.shape[1];
    context_.pool.for_each(heads, 2 * parked_rows * value_stride_ / heads,
                           [&](int64_t head) { fold_parked(tasks, head); });
  }

 private:
  struct alignas(kLineBytes) Workspace {
    KeyTiles tiles;
    Word* queries;
    float* query_scales;
    KeyRange* ranges;
    SoftmaxRows segment;
  };

  int64_t task_rows() const {
    const int64_t share =
        queries_.shape[0] * queries_.shape[1] / (context_.pool.threads() * (kSpansPerThread + 1));
    const int64_t min_rows =
        std::holds_alternative<RowPages>(source_.pages) ? kMinPackingRows : kTaskRowsUnit;
    return std::clamp(share / kTaskRowsUnit * kTaskRowsUnit, min_rows, kMaxTaskRows);
  }

  bool is_wanted(int64_t first_head, int64_t end_head) const {
    const auto is_among = [&](int64_t head) { return first_head <= head && head < end_head; };
    return source_.wanted_heads.empty() || std::ranges::any_of(source_.wanted_heads, is_among);
  }

  void run_task(const AttentionTask& task, Workspace& space) const {
    const KeySpan& span = task.span;
    for (int64_t token = 0, row = 0; token < task.tokens; ++token) {
      for (int64_t head = task.first_head; head < task.first_head + task.heads; ++head, ++row) {
        if (token + 2 < task.tokens)
          prefetch(queries_.at<float>(span.token + token + 2, head), layout_.key_width);
        space.query_scales[row] = codec_.round_query(queries_.at<float>(span.token + token, head),
                                                     layout_.key_width, balance_of(spec_.key_balance, head),
                                                     scale_, space.queries + row * query_stride_);
      }
    }

    const bool parks = task.parked.values != nullptr;
    const SoftmaxRows& segment = parks ? task.parked : space.segment;
    const int64_t first_tile = span.keys.begin / kTileKeys * kTileKeys;
    for (int64_t tile = first_tile; tile < span.keys.end; tile += kTileKeys) {
      if (tile == first_tile || tile % kSegmentKeys == 0) empty(segment, task.rows());
      const int64_t end = tile + kTileKeys;
      for (int64_t token = 0; token < task.tokens; ++token) {
        const KeyRange seen =
            clipped(task.tokens == 1 ? span.keys : keys_of(source_, span.token + token), tile, end);
        const auto start = static_cast<int32_t>(tile);
        std::fill_n(space.ranges + token * task.heads, task.heads,
                    KeyRange{seen.begin - start, seen.end - start});
      }
      const TileAttention attention{layout_,
                                    task.rows(),
                                    space.queries,
                                    query_stride_,
                                    space.query_scales,
                                    space.ranges,
                                    space.tiles.blocks(),
                                    space.tiles.next_blocks(),
                                    segment};
      if (task.streamed_heads > 0) {
        StreamedRows stored;
        stored.heads = task.streamed_heads;
        space.tiles.find_rows(tile, stored);
        codec_.stream_tile(attention, stored);
      } else {
        space.tiles.load(tile);
        codec_.attend_tile(attention);
      }
      if (parks || (end < span.keys.end && end % kSegmentKeys != 0)) continue;
      for (int64_t head = task.first_head; head < task.first_head + task.heads; ++head)
        fold(task, head, segment);
    }
  }

  static void empty(const SoftmaxRows& state, int64_t rows) {
    std::fill_n(state.max, round_up(rows, kPadding), -std::numeric_limits<float>::infinity());
    std::fill_n(state.sum, round_up(rows, kPadding), 0.0F);
    std::fill_n(state.values, rows * state.stride, 0.0F);
  }

  const float* balance_of(const Tensor& balance, int64_t query_head) const {
    return balance ? context_.balance_of(balance, query_head * spec_.heads / queries_.shape[1]) : nullptr;
  }

  // The later tiles of a segment are folded into its first, and then that into the partial result.
  void fold_parked(std::span<const AttentionTask> tasks, int64_t head) const {
    const AttentionTask* first = nullptr;
    for (const AttentionTask& task : tasks) {
      if (task.parked.values == nullptr || head < task.first_head || head >= task.first_head + task.heads)
        continue;
      if (first == nullptr || task.span.token != first->span.token ||
          task.span.keys.begin % kSegmentKeys == 0) {
        if (first != nullptr) fold(*first, head, first->parked);
        first = &task;
        continue;
      }
      for (int64_t row = head - task.first_head; row < task.rows(); row += task.heads)
        context_.table.rows.fold(row_of(first->parked, row), row_of(task.parked, row), layout_.value_width);
    }
    if (first != nullptr) fold(*first, head, first->parked);
  }

  static SoftmaxRow row_of(const SoftmaxRows& rows, int64_t row) {
    return {rows.max + row, rows.sum + row, rows.values + row * rows.stride};
  }

  // Folds one head of a segment's result into the partial result. It overwrites the segment's rows of that
  // head.
  void fold(const AttentionTask& task, int64_t head, const SoftmaxRows& segment) const {
    const float* balance = balance_of(spec_.value_balance, head);
    int64_t row = head - task.first_head;
    for (int64_t token = task.span.token; token < task.span.token + task.tokens; ++token, row += task.heads) {
      if (token + 4 < task.span.token + task.tokens)
        prefetch(partial_.values.at<float>(token + 4, head), layout_.value_width);
      float* values = segment.values + row * segment.stride;
      if (balance != nullptr) context_.table.rows.scale(values, balance, layout_.value_width, values);
      context_.table.rows.fold({partial_.max.at<float>(token, head), partial_.sum.at<float>(token, head),
                                partial_.values.at<float>(token, head)},
                               row_of(segment, row), layout_.value_width);
    }
  }

  Context& context_;
  const Tensor& queries_;
  const Source& source_;
  const Partial& partial_;
  TrackSpec spec_;
  float scale_;
  const PageCodec& codec_;
  BlockLayout layout_;
  int64_t query_stride_;
  int64_t value_stride_;
};

}  // namespace

void Attention::attend(const Tensor& queries, const Source& source, float scale, const Partial& partial) {
  const Call call(context_, queries, source, scale, partial);
  const int64_t threads = context_.pool.threads();
  whole_tasks_.clear();
  call.list_tasks(whole_tasks_);
  const Arena::Scope call_scope(context_.scratch);
  const bool decodes =
      std::ranges::all_of(whole_tasks_, [](const auto& task) { return task.rows() <= kStreamingRows; });
  const bool by_tile =
      threads > 1 && decodes && pieces_of(whole_tasks_, kSegmentKeys) < kMinSegmentsPerThread * threads;
  const int64_t piece_keys = by_tile ? kTileKeys : kSegmentKeys;
  const Sharing sharing{piece_keys, threads / std::max<int64_t>(1, pieces_of(whole_tasks_, piece_keys))};
  call.pack_shared_rows(whole_tasks_, sharing);
  split_heads(whole_tasks_, sharing);
  // Decodes go by KV head, as the rows were written, so that each NUMA node reads the heads that it holds.
  std::ranges::sort(whole_tasks_, {}, [&](const AttentionTask& task) {
    return std::tuple(decodes ? task.span.head : -task.cost(), task.span.token, task.first_head);
  });
  int64_t total_cost = 0;
  for (const AttentionTask& task : whole_tasks_) total_cost += task.cost();
  const int64_t max_cost = threads == 1 ? total_cost : total_cost / (threads * kSpansPerThread);

  // Tasks run in waves, so that the results parked at any time take bounded memory. Tiles are few, and
  // must be folded in one wave.
  for (auto next = whole_tasks_.begin(); next != whole_tasks_.end();) {
    const Arena::Scope scope(context_.scratch);
    wave_.clear();
    for (int64_t parked = 0; next != whole_tasks_.end() && (by_tile || parked < kMaxParkedBytes);) {
      AttentionTask task = *next;
      const bool one_piece = pieces_of(task, piece_keys) == 1;
      const bool begun = next->parked.stride != 0;
      if (!begun && (one_piece || (task.cost() <= max_cost && !call.streams_rows(task)))) {
        wave_.push_back(*next++);
        continue;
      }
      KeyRange& keys = task.span.keys;
      keys = clipped(keys, 0, (keys.begin / piece_keys + 1) * piece_keys);
      task.parked = next->parked = call.allocate_rows(task.rows());
      parked += call.bytes_of_rows(task.rows());
      wave_.push_back(task);
      next->span.keys.begin = keys.end;
      if (one_piece) ++next;
    }
    // The processor prefetches past the end of a head's part of a page, into the next head's. So a thread
    // takes all its heads through one segment before the next.
    const bool streams = call.streams_rows(wave_.back());
    if (streams || decodes) {
      const int64_t together = ceil_div(spec_of(source.pages).heads, streams ? 1 : threads);
      std::ranges::sort(wave_, {}, [&](const AttentionTask& task) {
        return std::tuple(task.span.head / together, task.span.token, task.span.keys.begin, task.first_head);
      });
    }
    call.run(wave_);
  }
}

}  // namespace farspan::cpu
