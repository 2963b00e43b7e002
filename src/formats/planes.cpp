#include "formats/planes.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <memory>
#include <numeric>
#include <utility>

#include "formats/numbers.h"

namespace farspan {
namespace {

// Where neighbouring outputs are stored side by side, so many are gathered together.
constexpr int64_t kTileRows = 64;

template <class T>
T value_at(const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// Turns 2 * Run codes in order into Run bytes, with the first Run codes in their low halves.
template <int Run>
void restack(const std::byte* from, std::byte* to) {
  using Codes = uint8_t __attribute__((vector_size(16)));
  using Longs = uint64_t __attribute__((vector_size(16)));
  const Longs pairs = Run == 16 ? value_at<Longs>(from) : Longs{value_at<uint64_t>(from), 0};
  const Codes even = std::bit_cast<Codes>(pairs) & 15;
  const Codes odd = std::bit_cast<Codes>(pairs >> 4) & 15;
  const auto first = std::bit_cast<Longs>(
      __builtin_shufflevector(even, odd, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23));
  const auto second = std::bit_cast<Longs>(
      __builtin_shufflevector(even, odd, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31));
  const Longs stacked = first | (Run == 16 ? second : __builtin_shufflevector(first, first, 1, 1)) << 4;
  std::memcpy(to, &stacked, Run);
}

// Moves the low four nibbles to the low halves of four bytes.
uint32_t spread_nibbles(uint32_t word) {
  word = ((word & 0xFFFF) | (word & 0xFF00) << 8) & 0x00FF00FF;
  return (word | word << 4) & 0x0F0F0F0F;
}

// In each of the 8 columns, nibble j of word i changes places with nibble i of word j.
void transpose_nibbles(uint32_t (&words)[8][8]) {
  constexpr std::array<uint32_t, 3> kMasks{0x0F0F0F0F, 0x00FF00FF, 0x0000FFFF};
#pragma GCC unroll 3
  for (int stage = 0; stage < 3; ++stage) {
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) {
      const int step = 1 << stage;
      if ((i & step) != 0) continue;
#pragma GCC unroll 1
      for (int k = 0; k < 8; ++k) {
        const uint32_t differing = (words[i][k] >> 4 * step ^ words[i + step][k]) & kMasks[stage];
        words[i][k] ^= differing << 4 * step;
        words[i + step][k] ^= differing;
      }
    }
  }
}

constexpr uint64_t awq_nibble(uint64_t output) { return output % 2 * 4 + output % 8 / 2; }

class Int4Weight final : public PlanarWeight {
 public:
  Int4Weight(Int4Planes planes, BlockType type)
      : p_(std::move(planes)), block_(block_info(type)), run_(std::min<int64_t>(16, block_.columns / 2)) {
    if (p_.column_order.empty() && p_.inputs % block_.columns == 0) return;
    inputs_by_column_.resize(round_up(p_.inputs, block_.columns));
    for (int32_t input = 0; input < p_.inputs; ++input)
      inputs_by_column_[p_.column_order.empty() ? input : p_.column_order[input]] = input;
  }

  const Int4Planes& planes() const { return p_; }

  void gather(Interval rows, Interval blocks, std::byte* out) const override {
    const int64_t row_bytes = blocks.size() * block_.bytes;
    for (int64_t first = rows.begin; first < rows.end;) {
      const Tile tile{{first, std::min(rows.end, first / 8 * 8 + kTileRows)}, row_bytes};
      std::byte* start = out + (first - rows.begin) * row_bytes;
      if (p_.layout == Int4Layout::compressed_tensors) {
        for (int64_t row = first; row < tile.rows.end; ++row)
          codes_of_row(row, blocks, start + (row - first) * row_bytes);
      }
      for (int64_t block = blocks.begin; block < blocks.end; ++block, start += block_.bytes) {
        for (int64_t at = 0; at < block_.columns / 2; at += 4) {
          const int64_t column = block * block_.columns + (at & -run_) + at;
          if (p_.layout == Int4Layout::awq) awq_words(tile, column, start + at);
          if (p_.layout == Int4Layout::gptq) gptq_words(tile, column, start + at);
        }
        finish_blocks(tile, block, start);
      }
      first = tile.rows.end;
    }
  }

  std::vector<Tensor> tensors() const override {
    return p_.zeros ? std::vector{p_.codes, p_.scales, p_.zeros} : std::vector{p_.codes, p_.scales};
  }

 private:
  // Rows that lie within kTileRows of a multiple of 8, and the distance between them in the output.
  struct Tile {
    Interval rows;
    int64_t row_bytes;
  };

  // A word of a block that begins with `column` has this input in its nibble j.
  int64_t input_of(int64_t column, int j) const {
    column += j / 2 + j % 2 * run_;
    return inputs_by_column_.empty() ? column : inputs_by_column_[column];
  }

  // These two write that word for each row of a tile.
  void awq_words(const Tile tile, int64_t column, std::byte* out) const {
    const int64_t first = tile.rows.begin / 8;
    const int64_t count = ceil_div(tile.rows.end, 8) - first;
    uint32_t words[8][8]{};
    for (int j = 0; j < 8; ++j) {
      const std::byte* from = static_cast<const std::byte*>(p_.codes.data) +
                              (input_of(column, j) * p_.codes.shape[1] + first) * 4;
      if (count == 8) {
        std::memcpy(words[j], from, sizeof words[j]);
      } else {
        std::memcpy(words[j], from, count * 4);
      }
    }
    transpose_nibbles(words);
    for (uint64_t i = tile.rows.begin - 8 * first, end = tile.rows.end - 8 * first; i < end; ++i) {
      std::memcpy(out, &words[awq_nibble(i)][i / 8], 4);
      out += tile.row_bytes;
    }
  }

  void gptq_words(const Tile tile, int64_t column, std::byte* out) const {
    const int64_t count = tile.rows.size();
    // Calls `use` with each row's word, shifted so that nibble j's input is lowest.
    const auto for_rows = [&](int j, const auto& use) {
      const int64_t input = input_of(column, j);
      const std::byte* from = p_.codes.address(input / 8, tile.rows.begin);
      const auto shift = static_cast<uint32_t>(input % 8 * 4);
      for (int64_t i = 0; i < count; ++i) use(i, value_at<uint32_t>(from + 4 * i) >> shift);
    };
    std::array<uint32_t, kTileRows> words{};
    if (inputs_by_column_.empty()) {
      for_rows(0, [&](int64_t i, uint32_t word) { words[i] = spread_nibbles(word); });
      for_rows(1, [&](int64_t i, uint32_t word) { words[i] |= spread_nibbles(word) << 4; });
    } else {
      for (int j = 0; j < 8; ++j)
        for_rows(j, [&](int64_t i, uint32_t word) { words[i] |= (word & 15) << 4 * j; });
    }
    for (int64_t i = 0; i < count; ++i) std::memcpy(out + i * tile.row_bytes, &words[i], 4);
  }

  void codes_of_row(int64_t row, Interval blocks, std::byte* out) const {
    const std::byte* codes = p_.codes.address(row);
    const auto code = [codes](uint32_t input) { return codes[input / 2] >> input % 2 * 4 & std::byte{15}; };
    const int32_t* inputs = inputs_by_column_.empty() ? nullptr : inputs_by_column_.data();
    const int64_t run = run_;
    const int64_t code_bytes = block_.columns / 2;
    const int64_t step = block_.bytes;
    for (int64_t block = blocks.begin; block < blocks.end; ++block, out += step) {
      for (int64_t at = 0; at < code_bytes; at += run) {
        const int64_t column = 2 * (block * code_bytes + at);
        if (inputs != nullptr) {
          for (int64_t i = 0; i < run; ++i)
            out[at + i] = code(inputs[column + i]) | code(inputs[column + run + i]) << 4;
        } else if (run == 16) {
          restack<16>(codes + column / 2, out + at);
        } else {
          restack<8>(codes + column / 2, out + at);
        }
      }
    }
  }

  // The bits of a float32, of which the lowest five are clear.
  static uint32_t scale_bits(const std::byte* scale, DType dtype) {
    if (dtype == DType::bf16) return uint32_t{value_at<uint16_t>(scale)} << 16;
    if (dtype == DType::f16) return std::bit_cast<uint32_t>(from_f16(value_at<uint16_t>(scale)));
    return std::isnan(value_at<float>(scale)) ? 0x7FC00000 : (value_at<uint32_t>(scale) + 16) & ~31U;
  }

  // Adds the scale and the zero to one block of each row, and gives that code to the columns past the last.
  void finish_blocks(const Tile tile, int64_t block, std::byte* out) const {
    const int64_t group = block * block_.columns / p_.group;
    const bool by_row = p_.layout == Int4Layout::compressed_tensors;
    const bool is_awq = p_.layout == Int4Layout::awq;
    // Where a plane's entries for the group begin, and how many bytes lie between them.
    const auto entries = [&](const Tensor& plane) {
      return std::pair{by_row ? plane.address(0, group) : plane.address(group),
                       plane.strides[by_row ? 0 : 1] * size_of(plane.dtype)};
    };
    const auto [scales, scale_step] = entries(p_.scales);
    const auto [zeros, zero_step] = entries(p_.zeros ? p_.zeros : p_.scales);
    const int64_t columns = block_.columns;
    const int64_t used = p_.inputs - block * columns;
    for (int64_t row = tile.rows.begin; row < tile.rows.end; ++row, out += tile.row_bytes) {
      uint32_t zero = 8;
      if (p_.zeros) {
        const auto word = value_at<uint32_t>(zeros + (row >> 3) * zero_step);
        zero = ((word >> 4 * (is_awq ? awq_nibble(row) : row & 7)) + p_.zero_offset) & 15;
      }
      const uint32_t bits = scale_bits(scales + row * scale_step, p_.scales.dtype);
      const uint32_t tail = (columns == 16 ? bits : bits >> 8) | zero;
      std::memcpy(out + columns / 2, &tail, 3);
      if (columns == 16) out[11] = static_cast<std::byte>(tail >> 24);
      for (int64_t i = used; i < columns; ++i) {
        std::byte& pair = out[i / (2 * run_) * run_ + i % run_];
        const int64_t shift = i / run_ % 2 * 4;
        pair = (pair & ~(std::byte{15} << shift)) | static_cast<std::byte>(zero << shift);
      }
    }
  }

  Int4Planes p_;
  BlockInfo block_;
  int64_t run_;  // the bytes whose low halves hold neighbouring columns
  // The inverse of column_order, padded to whole blocks. It is empty if inputs and columns are the same.
  std::vector<int32_t> inputs_by_column_;
};

class Nvfp4Weight final : public PlanarWeight {
 public:
  Nvfp4Weight(const Tensor& codes, const Tensor& scales) : codes_(codes), scales_(scales) {}

  // A block is four scales, and then 8 bytes of codes for each.
  void gather(Interval rows, Interval blocks, std::byte* out) const override {
    constexpr int64_t kBytes = block_info(BlockType::nvfp4).bytes;
    const int64_t groups = scales_.shape[1];
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const std::byte* codes = codes_.address(row);
      const std::byte* scales = scales_.address(row);
      for (int64_t first = 4 * blocks.begin; first < 4 * blocks.end; first += 4, out += kBytes) {
        const int64_t count = std::min<int64_t>(4, groups - first);
        if (count < 4) std::memset(out, 0, kBytes);
        for (int64_t i = 0; i < count; ++i) {
          out[i] = scales[first + i];
          restack<8>(codes + 8 * (first + i), out + 4 + 8 * i);
        }
      }
    }
  }

  std::vector<Tensor> tensors() const override { return {codes_, scales_}; }

 private:
  Tensor codes_;
  Tensor scales_;
};

}  // namespace

BlockType int4_block_type(int64_t inputs, int64_t group, DType scales) {
  if (scales == DType::f32) return BlockType::int4_16;
  // Where it can, a block divides the row too. Otherwise the last one is padded.
  const int64_t padded = round_up(inputs, 32);
  const int64_t common = group >= inputs ? padded : std::gcd(padded, group);
  for (const BlockType type : {BlockType::int4_128, BlockType::int4_64, BlockType::int4_32}) {
    if (common % block_info(type).columns == 0) return type;
  }
  return BlockType::int4_16;
}

Weight int4_weight(Int4Planes planes) {
  const BlockType type = int4_block_type(planes.inputs, planes.group, planes.scales.dtype);
  const auto gathered = std::make_shared<const Int4Weight>(std::move(planes), type);
  const Int4Planes& kept = gathered->planes();
  Weight weight(type, gathered, kept.outputs, kept.inputs);
  if (!kept.column_order.empty())
    weight.column_order = Tensor::dense(kept.column_order.data(), DType::i32, {kept.inputs});
  return weight;
}

Weight nvfp4_weight(const Tensor& codes, const Tensor& scales, float factor) {
  Weight weight(BlockType::nvfp4, std::make_shared<const Nvfp4Weight>(codes, scales), codes.shape[0],
                2 * codes.shape[1]);
  weight.factor = factor;
  return weight;
}

}  // namespace farspan
