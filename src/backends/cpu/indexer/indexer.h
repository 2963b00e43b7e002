#pragma once

#include <vector>

#include "backends/cpu/attention/key_tiles.h"

namespace farspan::cpu {

// Some tokens of one sequence against a span of its keys.
struct IndexerTask {
  KeySpan span;  // its token is the task's first
  int64_t tokens = 0;
  TopK best;                 // the best rows for this task's tokens alone
  bool joins_later = false;  // it is not the first span of its tokens, and `best` is scratch
  float* errors = nullptr;   // [tokens], if the TopK asks for them and the kernels round

  int64_t cost() const { return tokens * (span.keys.end - span.keys.begin); }
};

// Backend::select_top_k.
class Indexer {
 public:
  explicit Indexer(Context& context) : context_(context) {}

  void select_top_k(const Tensor& queries, const Tensor& weights, const Source& source, const TopK& topk);

 private:
  void list_tasks(const Source& source, const TopK& topk);

  Context& context_;
  std::vector<IndexerTask> tasks_;  // kept for its capacity
};

}  // namespace farspan::cpu
