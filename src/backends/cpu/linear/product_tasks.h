#pragma once

// How the products of one job are cut into tasks. No cut changes a bit, since a task has all the inputs of
// its outputs.

#include <vector>

#include "backends/cpu/runtime/node_shares.h"

namespace farspan::cpu {

// Some rows times some neighbouring columns of one of several submatrices. The columns begin with a strip.
struct ProductPart {
  int64_t submatrix = 0;
  Interval rows;
  Interval columns;
};

class ProductTasks {
 public:
  // `tile_columns` is the width of the kernels' register tile.
  ProductTasks(int64_t threads, const NodeShares& nodes, int64_t tile_columns)
      : threads_(threads), nodes_(nodes), tile_columns_(tile_columns) {}

  void clear() { wanted_.clear(); }
  // Asks for `rows` rows times some whole panels of a submatrix, which has `outputs` in all.
  void add(int64_t submatrix, int64_t rows, int64_t outputs, Interval panels);
  // Cuts what was added into tasks of at most a panel, and returns their number. They are listed node by
  // node, so that a job in ranges gives each worker the panels that its node holds.
  int64_t cut();

  ProductPart task(int64_t index) const;
  // Returns the first task after this one that reads other weights, which may be the number of tasks.
  int64_t next_columns(int64_t index) const;

 private:
  struct Run {
    ProductPart whole;
    int64_t outputs = 0;
    int64_t row_cuts = 1;
    int64_t first_task = 0;
  };

  void choose_sizes();
  const Run& run_of(int64_t task) const;

  int64_t threads_;
  const NodeShares& nodes_;
  int64_t tile_columns_;
  int64_t task_columns_ = 0;
  int64_t task_rows_ = 0;
  // These are members so that their memory is reused.
  std::vector<Run> wanted_;
  std::vector<Run> runs_;
};

}  // namespace farspan::cpu
