#include "engine/decode_graphs.h"

#include <algorithm>
#include <bit>

#include "core/error.h"

namespace farspan {
namespace {

constexpr size_t kMaxGraphs = 128;

void widen_table(std::vector<PageId>& table, int64_t& width, int64_t rows) {
  const auto wider = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(width)));
  std::vector<PageId> padded(rows * wider, -1);
  for (int64_t row = 0; row < rows; ++row)
    std::copy_n(table.begin() + row * width, width, padded.begin() + row * wider);
  table = std::move(padded);
  width = wider;
}

}  // namespace

Batch DecodeGraphs::padded(Batch batch) {
  widen_table(batch.block_table, batch.table_width, std::ssize(batch.tokens));
  for (WindowTable& window : batch.windows) widen_table(window.pages, window.width, std::ssize(batch.tokens));
  return batch;
}

Tensor DecodeGraphs::run(const Batch& batch, FunctionRef<Tensor()> forward,
                         FunctionRef<void()> before_replay) {
  std::vector<int64_t> key{std::ssize(batch.tokens), batch.table_width};
  for (const WindowTable& window : batch.windows) key.push_back(window.width);

  const auto found = graphs_.find(key);
  if (found == graphs_.end()) {
    // A shape's first step runs op by op. That allocates and uploads all that a recording must find in place.
    const Tensor state = forward();
    if (graphs_.size() == kMaxGraphs)
      graphs_.erase(
          std::ranges::min_element(graphs_, {}, [](const auto& entry) { return entry.second.last_used; }));
    graphs_.emplace(key, Graph{state.shape, ++steps_});
    return state;
  }

  // On a replay the arena does not know of the pass, and would hand out the memory of its result.
  Graph& graph = found->second;
  if (!graph.result) graph.result.emplace(graph.shape.elements() * size_of(DType::f32), &device_.memory());
  const Tensor result = Tensor::dense(graph.result->data(), DType::f32, graph.shape);
  if (!graph.recording) {
    graph.recording = device_.record([&] {
      const Tensor state = forward();
      FARSPAN_INVARIANT(state.is_dense());
      device_.copy(result.data, state.data, result.bytes());
    });
  }
  graph.last_used = ++steps_;
  before_replay();
  graph.recording->replay();
  return result;
}

}  // namespace farspan
