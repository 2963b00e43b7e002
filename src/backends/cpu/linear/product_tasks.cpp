#include "backends/cpu/linear/product_tasks.h"

#include <algorithm>
#include <array>
#include <limits>
#include <tuple>
#include <utility>

#include "backends/cpu/layout.h"

namespace farspan::cpu {
namespace {

// With so many tasks each, workers of unequal speed end close together.
constexpr int64_t kTasksPerThread = 4;
// Each task unpacks its weights, which takes about as long as so many rows.
constexpr int64_t kUnpackingRows = 4;
constexpr int64_t kMinEfficientRows = 96;
constexpr int64_t kMinTaskRows = 8;
// Up to so many rows, the kernels take a single strip as well as a tile.
constexpr int64_t kMaxStreamingRows = 6;
// The columns of a task of so few rows, and its time in percent of a whole panel's.
constexpr std::array<std::pair<int64_t, int64_t>, 3> kStreamingTimes{
    {{kPanelColumns, 100}, {2 * kStripColumns, 60}, {kStripColumns, 35}}};

}  // namespace

void ProductTasks::add(int64_t submatrix, int64_t rows, int64_t outputs, Interval panels) {
  const Interval columns{panels.begin * kPanelColumns, std::min(panels.end * kPanelColumns, outputs)};
  if (rows > 0 && columns.size() > 0) wanted_.push_back({{submatrix, {0, rows}, columns}, outputs});
}

// Cutting rows repeats the unpacking of weights, and cutting columns the reading of rows. So rows are cut
// while they are many, then columns, and then rows again if some workers would have nothing.
void ProductTasks::choose_sizes() {
  int64_t max_rows = 0;
  int64_t work = 0;
  for (const Run& run : wanted_) {
    max_rows = std::max(max_rows, run.whole.rows.size());
    work += run.whole.rows.size() * ceil_div(run.whole.columns.size(), kPanelColumns);
  }
  task_columns_ = kPanelColumns;
  task_rows_ = max_rows;
  if (threads_ == 1 || max_rows == 0) return;
  const auto count = [&](int64_t rows) {
    int64_t tasks = 0;
    for (const Run& run : wanted_)
      tasks += ceil_div(run.whole.rows.size(), rows) * ceil_div(run.whole.columns.size(), task_columns_);
    return tasks;
  };

  const int64_t wanted = kTasksPerThread * threads_;
  task_rows_ = std::min(max_rows, std::max(ceil_div(work, wanted), kMinEfficientRows));
  if (max_rows <= kMaxStreamingRows) {
    // A core reads fewer streams of memory more slowly, so a task is narrow only where that fills idle
    // workers.
    int64_t best = kPanelColumns;
    int64_t best_time = std::numeric_limits<int64_t>::max();
    for (const auto& [columns, time] : kStreamingTimes) {
      task_columns_ = columns;
      const int64_t all = ceil_div(count(max_rows), threads_) * time;
      if (all < best_time) std::tie(best, best_time) = std::pair(columns, all);
    }
    task_columns_ = best;
    return;
  }
  while (task_columns_ > tile_columns_ && count(task_rows_) < wanted) task_columns_ /= 2;

  // A few more cuts may fill the last round of tasks.
  const auto time = [&](int64_t rows) { return ceil_div(count(rows), threads_) * (rows + kUnpackingRows); };
  const bool is_uniform = wanted_.front().whole.rows.size() == wanted_.back().whole.rows.size() &&
                          wanted_.front().whole.rows.size() == max_rows;
  const int64_t cuts = ceil_div(max_rows, task_rows_);
  const int64_t max_cuts = std::max(2 * cuts + 1, ceil_div(threads_, count(max_rows)));
  task_rows_ = ceil_div(max_rows, cuts);
  for (int64_t more = cuts + 1; is_uniform && more <= std::min(max_cuts, max_rows / kMinTaskRows); ++more) {
    if (time(ceil_div(max_rows, more)) < time(task_rows_)) task_rows_ = ceil_div(max_rows, more);
  }
}

int64_t ProductTasks::cut() {
  choose_sizes();
  runs_.clear();
  int64_t tasks = 0;
  for (int node = 0; node < nodes_.count(); ++node) {
    for (Run run : wanted_) {
      const Interval held = nodes_.share(node, ceil_div(run.outputs, kPanelColumns)) * kPanelColumns;
      Interval& columns = run.whole.columns;
      columns = {std::max(columns.begin, held.begin), std::min(columns.end, held.end)};
      if (columns.begin >= columns.end) continue;
      run.row_cuts = ceil_div(run.whole.rows.size(), task_rows_);
      run.first_task = tasks;
      tasks += run.row_cuts * ceil_div(columns.size(), task_columns_);
      runs_.push_back(run);
    }
  }
  return tasks;
}

const ProductTasks::Run& ProductTasks::run_of(int64_t task) const {
  return *(std::ranges::upper_bound(runs_, task, {}, &Run::first_task) - 1);
}

ProductPart ProductTasks::task(int64_t index) const {
  const Run& run = run_of(index);
  const int64_t cut = (index - run.first_task) % run.row_cuts;
  const int64_t column = run.whole.columns.begin + (index - run.first_task) / run.row_cuts * task_columns_;
  const int64_t rows = run.whole.rows.size();
  return {run.whole.submatrix,
          {rows * cut / run.row_cuts, rows * (cut + 1) / run.row_cuts},
          {column, std::min(column + task_columns_, run.whole.columns.end)}};
}

int64_t ProductTasks::next_columns(int64_t index) const {
  const Run& run = run_of(index);
  return index + run.row_cuts - (index - run.first_task) % run.row_cuts;
}

}  // namespace farspan::cpu
