#pragma once

#include <vector>

#include "backends/cpu/key_tiles.h"

namespace farspan::cpu {

// Some tokens of one sequence against a run of its keys.
struct IndexerTask {
  KeyRun run;  // its token is the task's first
  int64_t tokens = 0;
  Ranking best;              // of these tokens alone
  bool joins_later = false;  // it is not the first run of its tokens, and `best` is scratch
  float* errors = nullptr;   // [tokens], if the ranking asks for them and the kernels round

  int64_t cost() const { return tokens * (run.keys.end - run.keys.begin); }
};

// Backend::rank.
class Indexer {
 public:
  explicit Indexer(Machine& machine) : machine_(machine) {}

  void rank(const Tensor& queries, const Tensor& weights, const Source& source, const Ranking& ranking);

 private:
  void list_tasks(const Source& source, const Ranking& ranking);

  Machine& machine_;
  std::vector<IndexerTask> tasks_;  // kept for its capacity
};

}  // namespace farspan::cpu
