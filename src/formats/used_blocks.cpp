#include "formats/used_blocks.h"

#include <algorithm>
#include <cstring>

namespace farspan {
namespace {

struct UsedBlocks final : PlanarWeight {
  void gather(Interval rows, Interval blocks, std::byte* out) const override {
    const int64_t bytes = block_info(*whole.blocks).bytes;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const std::byte* stored = whole.row_at(row);
      for (int64_t block = blocks.begin; block < blocks.end; ++block, out += bytes)
        std::memcpy(out, stored + used[block] * bytes, bytes);
    }
  }
  std::vector<Tensor> tensors() const override { return whole.stored(); }

  Weight whole;
  std::vector<int32_t> used;  // the indices of the blocks that are kept, in stored order
  std::vector<int32_t> column_order;
};

}  // namespace

Weight without_unused_blocks(const Weight& weight) {
  const auto width = static_cast<int32_t>(block_info(*weight.blocks).columns);
  const std::span order(weight.column_order.at<int32_t>(), weight.inputs());
  const auto blocks = std::make_shared<UsedBlocks>();
  blocks->whole = weight;
  std::vector<int32_t>& used = blocks->used;
  for (const int32_t column : order) used.push_back(column / width);
  std::ranges::sort(used);
  used.erase(std::unique(used.begin(), used.end()), used.end());
  if (std::ssize(used) * width == weight.block_columns()) return weight;

  for (const int32_t column : order) {
    const auto block = static_cast<int32_t>(std::ranges::lower_bound(used, column / width) - used.begin());
    blocks->column_order.push_back(block * width + column % width);
  }
  Weight part(*weight.blocks, blocks, weight.outputs(), std::ssize(used) * width);
  part.factor = weight.factor;
  part.column_order = Tensor::dense(blocks->column_order.data(), DType::i32, {weight.inputs()});
  return part.columns(0, weight.inputs());
}

}  // namespace farspan
