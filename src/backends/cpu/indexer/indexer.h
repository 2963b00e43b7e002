#pragma once

#include <vector>

#include "backends/cpu/attention/key_tiles.h"

namespace farspan::cpu {

// Some tokens of one sequence against a run of its keys.
struct IndexerTask {
  KeyRun run;  // its token is the task's first
  int64_t tokens = 0;
  TopK best;                 // of these tokens alone
  bool joins_later = false;  // it is not the first run of its tokens, and `best` is scratch
  float* errors = nullptr;   // [tokens], if the ranking asks for them and the kernels round

  int64_t cost() const { return tokens * (run.keys.end - run.keys.begin); }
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
