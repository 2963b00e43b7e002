#include "backends/cpu/linear/product_tasks.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <vector>

#include "backends/cpu/layout.h"

namespace farspan::cpu {
namespace {

std::vector<WorkerPlace> places_on(int nodes, int threads) {
  std::vector<WorkerPlace> places(threads);
  for (int worker = 0; worker < threads; ++worker) places[worker].node = worker * nodes / threads;
  return places;
}

TEST(ProductTasks, CoverEachOutputOnceAndStayWithinAPanel) {
  std::mt19937 random(1);
  for (const int nodes : {1, 3}) {
    const ThreadPool pool(places_on(nodes, 3));
    const NodeShares shares(pool);
    for (int trial = 0; trial < 100; ++trial) {
      const int64_t tile_columns = trial % 2 == 0 ? kStripColumns : kPanelColumns;
      ProductTasks tasks(1 + random() % 70, shares, tile_columns);
      std::vector<std::vector<int>> visits(1 + random() % 3);
      std::vector<int64_t> outputs;
      int64_t max_rows = 0;
      for (std::vector<int>& own : visits) {
        const int64_t rows = 1 + random() % (trial % 3 == 0 ? 200 : 7);
        outputs.push_back(1 + random() % 300);
        own.resize(rows * outputs.back());
        max_rows = std::max(max_rows, rows);
        tasks.add(&own - visits.data(), rows, outputs.back(), {0, ceil_div(outputs.back(), kPanelColumns)});
      }
      for (int64_t task = 0, count = tasks.cut(); task < count; ++task) {
        const auto [index, rows, columns] = tasks.task(task);
        ASSERT_GT(rows.size(), 0);
        ASSERT_EQ(columns.begin % (max_rows > 6 ? tile_columns : kStripColumns), 0);
        ASSERT_EQ(columns.begin / kPanelColumns, (columns.end - 1) / kPanelColumns);
        for (int64_t i = 0; i < rows.size() * columns.size(); ++i)
          ++visits[index].at((rows.begin + i / columns.size()) * outputs[index] + columns.begin +
                             i % columns.size());
      }
      for (const std::vector<int>& own : visits) ASSERT_EQ(std::ranges::count(own, 1), std::ssize(own));
    }
  }
}

TEST(ProductTasks, FeedSixtyFourThreadsFromANarrowMatrix) {
  const NodeShares shares(ThreadPool::alone());
  for (const int64_t tile_columns : {kStripColumns, kPanelColumns}) {
    for (const int64_t rows : {1, 6, 32, 512}) {
      ProductTasks tasks(64, shares, tile_columns);
      tasks.add(0, rows, 1024, {0, 1024 / kPanelColumns});
      EXPECT_GE(tasks.cut(), 64) << rows << " rows in tiles of " << tile_columns;
    }
  }
}

TEST(ProductTasks, GiveANodesWorkersThePanelsThatItHoldsOfEveryExpert) {
  const ThreadPool pool(places_on(4, 8));
  const NodeShares shares(pool);
  ProductTasks tasks(pool.threads(), shares, kStripColumns);
  for (int64_t expert = 0; expert < 9; ++expert) tasks.add(expert, 1, 1024, {0, 16});
  for (const auto [node, begin, end] : pool.node_ranges(tasks.cut())) {
    EXPECT_EQ(end - begin, 9 * 4);
    for (int64_t task = begin; task < end; ++task)
      EXPECT_EQ(shares.node_of(tasks.task(task).columns.begin / kPanelColumns, 16), node);
  }
}

}  // namespace
}  // namespace farspan::cpu
