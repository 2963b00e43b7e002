#pragma once

#include <algorithm>
#include <optional>

#include "backends/cpu/cpu_backend.h"
#include "backends/cpu/linear/product_tasks.h"
#include "backends/cpu/runtime/kernel_table.h"
#include "backends/cpu/runtime/node_shares.h"
#include "platform/memory.h"
#include "platform/numa.h"
#include "platform/thread_pool.h"

namespace farspan::cpu {

// The rows of a prefill outgrow the second-level cache, and lie too far apart for the processor to foresee.
inline void prefetch(const float* row, int64_t width) { prefetch_lines(row, width * int64_t{sizeof(float)}); }

// What the op families of one back end share.
struct Context {
  explicit Context(const CpuOptions& options)
      : table(kernel_table(options.instruction_set)),
        rounds(options.arithmetic != Arithmetic::float32),
        pool(options.threads) {}

  const MatrixCodec& matrix_codec(WeightFormat format) const {
    return table.codec(rounds ? format : WeightFormat::float32);
  }
  // Row pages of any format are packed tile by tile as they are read, in this codec's blocks.
  const PageCodec& row_codec(bool exact = false) const {
    return table.codec(rounds && !exact ? CacheFormat::bits16 : CacheFormat::float32);
  }
  const PageCodec& codec_for(const Source& source) const {
    const auto* packed = std::get_if<PackedPages>(&source.pages);
    return packed != nullptr ? table.codec(packed->format) : row_codec(source.exact);
  }
  // Returns one head's part of a track's balance, or null if there is none or nothing is rounded.
  const float* balance_of(const Tensor& balance, int64_t head) const {
    return balance && rounds ? balance.at<float>(head) : nullptr;
  }

  // Returns memory for a matrix, whose panels `place` may then put on their nodes.
  std::byte* weight_memory(int64_t bytes) {
    std::byte* memory = weights.bytes(bytes);
    if (nodes.count() > 1) use_small_pages({memory, static_cast<size_t>(bytes)});
    return memory;
  }
  // While the result lives, the pages that this thread first writes come from the node that reads this panel.
  std::optional<PreferredNode> place(int64_t panel, int64_t panels) const {
    if (nodes.count() == 1) return std::nullopt;
    return std::optional<PreferredNode>(std::in_place, nodes.node_of(panel, panels));
  }
  // Has a matrix that stays in its file moved to the nodes that read it, before the next product.
  // `visit_rows(rows, add)` calls `add` with the memory of some of its outputs.
  void place_in_file(int64_t outputs, const auto& visit_rows) {
    const int64_t panels = ceil_div(outputs, kPanelColumns);
    for (int index = 0; nodes.count() > 1 && index < nodes.count(); ++index) {
      const Interval own = nodes.share(index, panels);
      if (own.size() == 0) continue;
      const auto add = [&](const std::byte* first, int64_t bytes) {
        page_mover.add({first, static_cast<size_t>(bytes)}, nodes.node_of(own.begin, panels));
      };
      visit_rows(Interval{own.begin * kPanelColumns, std::min(own.end * kPanelColumns, outputs)}, add);
    }
  }

  const KernelTable& table;
  const bool rounds;
  ThreadPool pool;
  const NodeShares nodes{pool};
  ProductTasks product_tasks{pool.threads(), nodes, table.tile_columns};
  PageMover page_mover;
  Arena weights;  // huge pages, filled in the order of packing
  Arena scratch;  // only the calling thread allocates here; empty between ops
};

}  // namespace farspan::cpu
