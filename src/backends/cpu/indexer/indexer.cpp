#include "backends/cpu/indexer/indexer.h"

#include <algorithm>
#include <cmath>
#include <memory>

#include "ops/shortlist.h"

namespace farspan::cpu {
namespace {

// So many tokens share each tile of keys, which makes packing it cheap.
constexpr int64_t kTaskTokens = 16;
constexpr int64_t kPartsPerThread = 4;
constexpr int64_t kMinTaskKeys = 1024;
// The parts' lists are joined in a tree, so many at a time.
constexpr int64_t kJoinedParts = 4;

struct alignas(kLineBytes) Workspace {
  KeyTiles tiles;
  Word* queries;          // [tokens, heads, stride]
  float* factors;         // [tokens, heads]
  Shortlist* shortlists;  // [tokens]
};

// Returns the max by which rounding can move a query's score, divided by the key's scale. In units of both
// scales, each channel of either operand is off by at most 1/2, and a key's norm is under 2^15. The terms are
// under 2^31, so each float32 operation, here or in the exact kernel, adds at most 2^7.
float error_per_key_scale(const Word* query, int64_t stride, const float* factors, int64_t heads,
                          const BlockLayout& layout) {
  const auto width = static_cast<float>(layout.key_width);
  const float common = std::sqrt(width) * 0x1p14F + (width + static_cast<float>(2 * heads + 16)) * 0x1p7F;
  float error = 0;
  for (int64_t head = 0; head < heads; ++head) {
    int32_t sum = 0;
    for (const Word& word : std::span(query + head * stride, layout.key_words)) {
      sum += std::abs(word.pair[0]) + std::abs(word.pair[1]);
    }
    error += std::abs(factors[head]) * (static_cast<float>(sum) / 2 + common);
  }
  return error;
}

// Returns the largest scale among the keys of a span that lie in one tile.
float largest_scale(const Word* const* blocks, int64_t tile, KeyRange keys) {
  float largest = 0;
  for (int64_t key = std::max<int64_t>(keys.begin - tile, 0); key < std::min(keys.end - tile, kTileKeys);
       ++key) {
    const float scale = blocks[key / kBlockRows][key % kBlockRows].real;
    largest = std::max(largest, std::isnan(scale) ? INFINITY : scale);
  }
  return largest;
}

}  // namespace

void Indexer::list_tasks(const Source& source, const TopK& topk) {
  whole_tasks_.clear();
  int64_t total_cost = 0;
  const int64_t max_tokens = source.indices ? 1 : kTaskTokens;
  const int32_t* starts = source.sequences.query_starts.at<int32_t>();
  for (int64_t sequence = 0; sequence + 1 < source.sequences.query_starts.shape[0]; ++sequence) {
    for (int64_t first = starts[sequence]; first < starts[sequence + 1]; first += max_tokens) {
      const int64_t tokens = std::min(max_tokens, starts[sequence + 1] - first);
      const KeyRange keys = keys_of(source, first, tokens);
      if (keys.begin >= keys.end) continue;
      whole_tasks_.push_back({{sequence, 0, keys, first}, tokens, topk.slice(first, first + tokens)});
      total_cost += whole_tasks_.back().cost();
    }
  }

  // The best k do not depend on how the keys are cut.
  const int64_t threads = context_.pool.threads();
  tasks_.clear();
  for (const IndexerTask& whole : whole_tasks_) {
    const int64_t begin = whole.span.keys.begin;
    const int64_t keys = whole.span.keys.end - begin;
    const int64_t wanted = threads > 1 ? ceil_div(whole.cost() * threads * kPartsPerThread, total_cost) : 1;
    const int64_t parts = std::max<int64_t>(std::min(wanted, keys / kMinTaskKeys), 1);
    for (int64_t part = 0; part < parts; ++part) {
      IndexerTask& task = tasks_.emplace_back(whole);
      task.part = part;
      task.parts = parts;
      if (part == 0) continue;
      task.span.keys.begin = static_cast<int32_t>((begin + keys * part / parts) / kTileKeys * kTileKeys);
      tasks_[tasks_.size() - 2].span.keys.end = task.span.keys.begin;
      task.best = {context_.scratch.tensor(whole.best.rows.shape),
                   context_.scratch.tensor(whole.best.rows.shape, DType::i32)};
    }
  }
}

void Indexer::select_top_k(const Tensor& queries, const Tensor& weights, const Source& source,
                           const TopK& topk) {
  Arena& scratch = context_.scratch;
  const Arena::Scope scope(scratch);
  list_tasks(source, topk);
  if (tasks_.empty()) return;

  const PageCodec& codec = context_.codec_for(source);
  const TrackSpec spec = spec_of(source.pages);
  const BlockLayout layout = layout_of(spec, codec);
  const float* balance = context_.balance_of(spec.key_balance, 0);
  const int64_t heads = queries.shape[1];
  const int64_t stride = round_up(layout.key_words, kPadding);
  const int64_t max_tokens = std::ranges::max(tasks_, {}, &IndexerTask::tokens).tokens;
  auto* spaces = scratch.array<Workspace>(context_.pool.threads());
  for (int worker = 0; worker < context_.pool.threads(); ++worker) {
    std::construct_at(
        spaces + worker,
        Workspace{KeyTiles(context_, source, layout), scratch.array<Word>(max_tokens * heads * stride),
                  scratch.array<float>(max_tokens * heads), scratch.array<Shortlist>(max_tokens)});
    for (int64_t t = 0; t < max_tokens; ++t) {
      std::construct_at(spaces[worker].shortlists + t, scratch, topk.rows.shape[1]);
    }
  }

  const bool with_errors = topk.errors && codec.rounds;
  for (IndexerTask& task : tasks_) task.errors = with_errors ? scratch.array<float>(task.tokens) : nullptr;

  context_.pool.run(std::ssize(tasks_), Schedule::in_order, [&](int64_t index, int worker) {
    const IndexerTask& task = tasks_[index];
    Workspace& space = spaces[worker];
    for (int64_t t = 0, row = 0; t < task.tokens; ++t) {
      space.shortlists[t].clear();
      if (task.part == 0) space.shortlists[t].offer(task.best, t);
      for (int64_t head = 0; head < heads; ++head, ++row) {
        space.factors[row] = *weights.at<float>(task.span.token + t, head) *
                             codec.round_query(queries.at<float>(task.span.token + t, head), layout.key_width,
                                               balance, 1, space.queries + row * stride);
      }
    }

    float key_scale = 0;
    space.tiles.start(task.span, task.span);
    for (int64_t tile = task.span.keys.begin / kTileKeys * kTileKeys; tile < task.span.keys.end;
         tile += kTileKeys) {
      space.tiles.load(tile);
      if (with_errors)
        key_scale = std::max(key_scale, largest_scale(space.tiles.blocks(), tile, task.span.keys));
      for (int64_t t = 0; t < task.tokens; ++t) {
        const KeyRange seen = keys_of(source, task.span.token + t);
        const auto begin =
            static_cast<int32_t>(std::max<int64_t>({seen.begin, task.span.keys.begin, tile}) - tile);
        const auto end =
            static_cast<int32_t>(std::min<int64_t>({seen.end, task.span.keys.end, tile + kTileKeys}) - tile);
        if (begin >= end) continue;
        alignas(kLineBytes) float scores[kTileKeys];
        codec.index_tile({layout,
                          heads,
                          space.queries + t * heads * stride,
                          stride,
                          space.factors + t * heads,
                          space.tiles.blocks(),
                          {begin, end},
                          scores});
        space.shortlists[t].offer({scores + begin, scores + end}, static_cast<int32_t>(tile + begin));
      }
    }
    for (int64_t t = 0; t < task.tokens; ++t) space.shortlists[t].store(task.best, t);
    for (int64_t t = 0; with_errors && t < task.tokens; ++t) {
      task.errors[t] = key_scale * error_per_key_scale(space.queries + t * heads * stride, stride,
                                                       space.factors + t * heads, heads, layout);
    }
  });
  for (const IndexerTask& task : tasks_) {
    for (int64_t t = 0; with_errors && t < task.tokens; ++t) {
      float& error = *topk.errors.at<float>(task.span.token + t);
      error = std::max(error, std::isnan(task.errors[t]) ? INFINITY : task.errors[t]);
    }
  }

  auto* joining = scratch.array<int64_t>(std::ssize(tasks_));  // the tasks that take in later ones
  for (int64_t apart = 1;; apart *= kJoinedParts) {
    int64_t count = 0;
    for (const IndexerTask& task : tasks_) {
      if (task.part % (apart * kJoinedParts) == 0 && task.part + apart < task.parts)
        joining[count++] = &task - tasks_.data();
    }
    if (count == 0) return;
    context_.pool.run(count * max_tokens, Schedule::in_order, [&](int64_t item, int worker) {
      const IndexerTask* first = &tasks_[joining[item / max_tokens]];
      const int64_t t = item % max_tokens;
      if (t >= first->tokens) return;
      Shortlist& shortlist = spaces[worker].shortlists[0];
      shortlist.clear();
      for (int64_t i = 0; i < kJoinedParts && first->part + i * apart < first->parts; ++i)
        shortlist.offer(first[i * apart].best, t);
      shortlist.store(first->best, t);
    });
  }
}

}  // namespace farspan::cpu
