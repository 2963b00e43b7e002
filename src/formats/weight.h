#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "core/sharding.h"
#include "farspan/tensor.h"
#include "formats/block_type.h"
#include "formats/weight_format.h"

namespace farspan {

// A matrix whose codes, scales and zero points lie in separate tensors, and can be gathered into blocks.
class PlanarWeight {
 public:
  virtual ~PlanarWeight() = default;

  // Writes some blocks of each of some rows, with no gaps. Columns past the last are zeros. It is
  // thread-safe.
  virtual void gather(Interval rows, Interval blocks, std::byte* out) const = 0;
  // The tensors that it reads.
  virtual std::vector<Tensor> tensors() const = 0;
};

// A matrix [outputs, inputs] as a checkpoint holds it, at any alignment: floats, codes times a tensor of
// scales, or blocks.
class Weight {
 public:
  Weight() = default;
  Weight(const Tensor& floats) : Weight(floats, {}) {}  // NOLINT(google-explicit-constructor)
  Weight(const Tensor& quantised, const Tensor& by_tile);
  // Rows of whole blocks, with no gaps.
  Weight(BlockType type, const void* rows, int64_t outputs, int64_t inputs);
  Weight(BlockType type, std::shared_ptr<const PlanarWeight> gathered_from, int64_t outputs, int64_t inputs);

  // Returns the shape of the scales of a matrix with these codes and sizes.
  static Shape scales_shape(DType codes, int64_t outputs, int64_t inputs);

  int64_t outputs() const { return outputs_; }
  int64_t inputs() const { return inputs_; }
  int64_t bytes() const;
  bool is_quantised() const { return scales || blocks; }
  // Whether `codes` alone is the matrix.
  bool is_plain() const { return !is_quantised() && !row_order && !column_order; }

  Weight rows(int64_t begin, int64_t end) const;
  // With e2m1x2 both bounds are even.
  Weight columns(int64_t begin, int64_t end) const;

  // Reads the values of `count` columns from `first` on, which with e2m1x2 is even.
  void read(int64_t row, int64_t first, int64_t count, float* out) const;

  // Returns the start of a row in `codes`.
  const std::byte* row_at(int64_t row) const {
    return codes.address(row_order ? row_order.at<int32_t>()[row] : row);
  }
  // Returns the scales of the tiles that a row crosses.
  const std::byte* scales_of(int64_t row) const;

  // The columns of the blocks that a row touches. Column i is number first_column + i of them, or
  // column_order[i].
  int64_t block_columns() const { return blocks_.size() * block_info(*blocks).columns; }
  // Copies those blocks of some rows, with no gaps.
  void gather(Interval rows, std::byte* out) const;
  // The memory of the checkpoint that it reads.
  std::vector<Tensor> stored() const;

  Tensor codes{};   // a float format, e4m3 or e2m1x2; or the bytes of blocks, unless there are `planes`
  Tensor scales{};  // a float format or e8m0; with e2m1x2 the latter
  std::optional<BlockType> blocks{};
  std::shared_ptr<const PlanarWeight> planes{};
  float factor = 1;  // multiplies the values of blocks
  // Optional i32 [outputs] and [inputs], for floats and blocks: where each row and column is stored. Planes
  // have no row_order. They outlive the weight.
  Tensor row_order{};
  Tensor column_order{};
  // Where the matrix begins within its first tile or block, or for first_row within its planes.
  int64_t first_row = 0;
  int64_t first_column = 0;

 private:
  void read_stored(int64_t row, int64_t first, int64_t count, float* out) const;
  void read_blocks(int64_t row, int64_t first, int64_t count, float* out) const;

  int64_t outputs_ = 0;
  int64_t inputs_ = 0;
  Interval blocks_{};  // which blocks of a whole stored row this weight has
};

// The format of a matrix made of `parts`, none of them blocks, in a model whose floats are held in
// `of_floats`. Codes stay codes, unless nothing may be rounded.
WeightFormat format_for(std::span<const Weight> parts, WeightFormat of_floats);

// What the inputs of a product with blocks are rounded to.
enum class Activations : uint8_t { by_block_type, bits8, bits16 };

constexpr bool rounds_to_bytes(Activations activations, BlockType type) {
  return activations == Activations::by_block_type ? !block_info(type).is_fine
                                                   : activations == Activations::bits8;
}

// How a model's linear layers are held and multiplied.
struct MatrixFormats {
  WeightFormat floats = WeightFormat::bits16;
  Activations activations = Activations::by_block_type;
};

}  // namespace farspan
