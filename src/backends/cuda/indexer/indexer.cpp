#include "backends/cuda/indexer/indexer.h"

#include <algorithm>
#include <bit>
#include <vector>

#include "backends/cuda/device/tensor_views.h"
#include "backends/cuda/indexer/indexer_args.h"
#include "core/error.h"
#include "core/integers.h"

namespace farspan::cuda {
namespace {

constexpr int64_t kMaxIndexedRows = int64_t{1} << 30;
constexpr int64_t kMaxTopK = int64_t{1} << 24;

TopKView top_k_view(const TopK& topk) {
  const int64_t k = topk.rows.shape[1];
  require(k <= kMaxTopK, "CUDA ranks at most 2^24 keys for a query, got k = {}", k);
  return {rows_of<float>(topk.scores), rows_of<int32_t>(topk.rows), static_cast<int>(k)};
}

IndexKeys index_keys(const RowPages& pages) {
  const auto rows = static_cast<uint32_t>(pages.page_rows());
  return {any_view_of(pages.key),
          any_view_of(pages.key_rope),
          {static_cast<int>(rows), std::has_single_bit(rows) ? std::countr_zero(rows) : -1}};
}

// How many tokens and keys a round has, and the scratch memory that this takes.
struct RoundSize {
  int64_t tokens;
  int64_t keys;
  int64_t k;
  bool rounds_queries;

  // A level keeps an eighth at most. A span of 64 KiB stays in L1, and a million keys give 64 blocks.
  int64_t span() const { return std::max<int64_t>(8 * k, 1 << 14); }

  // Returns the max entries at each level of the selection.
  std::vector<int64_t> levels() const {
    std::vector<int64_t> entries{k + keys};
    while (entries.back() > span())
      entries.push_back(entries.back() / span() * k + std::min(entries.back() % span(), k));
    return entries;
  }

  int64_t bytes() const {
    const auto words = [&](int64_t count) { return round_up(4 * tokens * count, Allocator::kAlignment); };
    const std::vector<int64_t> entries = levels();
    int64_t total = words(1) + words(k) + words(entries[0]);
    for (size_t level = 1; level < entries.size(); ++level) total += 2 * words(entries[level]);
    return total + (rounds_queries ? words(sizeof(RoundedQuery) / 4) : 0);
  }

  // Fewer tokens cost little until too few share the keys, whereas each cut of the keys costs a selection.
  void shrink_to(int64_t scratch_bytes) {
    constexpr int64_t kSharingTokens = 16;
    constexpr int64_t kKeyUnit = 256;
    tokens = std::min<int64_t>(tokens, 1 << 15);  // the limits of a grid
    keys = std::min<int64_t>(keys, 1 << 26);
    while (bytes() > scratch_bytes) {
      if (tokens > kSharingTokens) {
        tokens = round_up(ceil_div(tokens, 2), kSharingTokens / 2);
      } else if (keys > std::max(kKeyUnit, round_up(k, kKeyUnit))) {
        keys = round_up(ceil_div(keys, 2), kKeyUnit);
      } else {
        require(tokens > 1, "CUDA needs {} bytes of scratch memory to rank k = {} keys, got {}", bytes(), k,
                scratch_bytes);
        tokens = ceil_div(tokens, 2);
      }
    }
  }
};

// The launches of one call, and the scratch memory that its rounds share.
class TopKLauncher {
 public:
  TopKLauncher(const Source& source, const IndexKeys& keys, const RoundSize& size, const Queue& queue)
      : source_(source),
        keys_(keys),
        size_(size),
        stream_(queue.stream),
        max_entries_(size.levels()),
        held_(queue.scratch.array<int32_t>(size.tokens)),
        rounded_(size.rounds_queries ? queue.scratch.array<RoundedQuery>(size.tokens) : nullptr) {
    for (const int64_t entries : max_entries_) {
      const int64_t listed = levels_.empty() ? size.k : entries;
      levels_.push_back({{queue.scratch.array<uint32_t>(size.tokens * entries), entries},
                         {queue.scratch.array<int32_t>(size.tokens * listed), listed}});
    }
  }

  // The arguments are those of one round's tokens.
  void select_top_k(int64_t first_token, const Tensor& queries, const Tensor& weights, const TopKView& topk,
                    int64_t end_key) const {
    const IndexQueries own{rows_of<const float>(queries), rows_of<const float>(weights),
                           static_cast<int>(queries.shape[1]), static_cast<int>(queries.shape[2])};
    Round round{
        .sequences = view_of(source_.sequences),
        .first_token = static_cast<int>(first_token),
        .tokens = static_cast<int>(queries.shape[0]),
        .ranges = rows_of<const int32_t>(source_.ranges.slice(0, first_token, source_.ranges.shape[0])),
        .entries = levels_[0],
        .held = held_};
    if (rounded_ != nullptr) launch_round_queries(own, round.tokens, keys_.key.code, rounded_, stream_);
    for (; round.first_key < end_key; round.first_key = round.end_key) {
      round.end_key = static_cast<int>(std::min(round.first_key + size_.keys, end_key));
      launch_list_held(round, topk, stream_);
      if (rounded_ != nullptr) {
        launch_score_on_tensor_cores(round, rounded_, own.heads, keys_, stream_);
      } else {
        launch_score_in_float32(round, own, keys_, stream_);
      }
      select(round, topk);
    }
  }

 private:
  void select(const Round& round, const TopKView& topk) const {
    for (size_t level = 0; level < levels_.size(); ++level) {
      launch_select({.round = round,
                     .topk = topk,
                     .first_row = static_cast<int>(source_.first_row),
                     .span = static_cast<int>(size_.span()),
                     .level = static_cast<int>(level),
                     .max_entries = static_cast<int>(max_entries_[level]),
                     .from = levels_[level],
                     .to = level + 1 < levels_.size() ? levels_[level + 1] : Entries{}},
                    stream_);
    }
  }

  const Source& source_;
  IndexKeys keys_;
  RoundSize size_;
  Stream stream_;
  std::vector<int64_t> max_entries_;
  std::vector<Entries> levels_;
  int32_t* held_;
  RoundedQuery* rounded_;
};

}  // namespace

void clear(const TopK& topk, Stream stream) {
  if (topk.rows.shape.elements() == 0) return;
  launch_clear(top_k_view(topk), static_cast<int>(topk.rows.shape[0]), stream);
}

void select_top_k(const Tensor& queries, const Tensor& weights, const Source& source, const TopK& topk,
                  const Queue& queue, int64_t scratch_bytes) {
  const auto* pages = std::get_if<RowPages>(&source.pages);
  require(pages != nullptr, "CUDA ranks the keys of row pages only");
  require(!source.indices, "CUDA ranks ranges of keys, not index lists");
  require(!topk.errors, "CUDA does not bound the errors of a ranking: rank an exact source instead");
  const Tensor& table = source.sequences.block_table;
  if (topk.rows.shape.elements() == 0 || table.shape.elements() == 0) return;
  const int64_t end_key = table.shape[1] * pages->page_rows();
  require(source.first_row + end_key <= kMaxIndexedRows,
          "CUDA ranks at most 2^30 rows of a sequence, but the block table spans {}",
          source.first_row + end_key);

  const IndexKeys keys = index_keys(*pages);
  const int64_t tokens = queries.shape[0];
  RoundSize size{
      .tokens = tokens,
      .keys = end_key,
      .k = top_k_view(topk).k,
      .rounds_queries = !source.exact && suits_tensor_cores(static_cast<int>(queries.shape[1]), keys)};
  size.shrink_to(scratch_bytes);

  const Arena::Scope scope(queue.scratch);
  const TopKLauncher launcher(source, keys, size, queue);
  for (int64_t first = 0; first < tokens; first += size.tokens) {
    const int64_t end = std::min(first + size.tokens, tokens);
    launcher.select_top_k(first, queries.slice(0, first, end), weights.slice(0, first, end),
                          top_k_view(topk.slice(first, end)), end_key);
  }
}

}  // namespace farspan::cuda
