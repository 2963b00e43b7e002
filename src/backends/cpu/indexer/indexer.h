#pragma once

#include <vector>

#include "backends/cpu/attention/key_tiles.h"

namespace farspan::cpu {

// Some tokens of one sequence against a span of its keys.
struct IndexerTask {
  KeySpan span;  // its token is the task's first
  int64_t tokens = 0;
  TopK best;  // the best rows for this task's tokens alone; scratch, except in their first part
  // The keys of these tokens are cut into `parts` tasks, which follow one another.
  int64_t part = 0;
  int64_t parts = 1;
  float* errors = nullptr;  // [tokens], if the TopK asks for them and the kernels round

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
  // These are members so that their memory is reused.
  std::vector<IndexerTask> whole_tasks_;
  std::vector<IndexerTask> tasks_;
};

}  // namespace farspan::cpu
