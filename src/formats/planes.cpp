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

using FourWords = uint32_t __attribute__((vector_size(16)));

// Moves the low four nibbles of each word to the low halves of its bytes.
FourWords spread_nibbles(FourWords words) {
  words = (words & 0xFF) | (words & 0xFF00) << 8;
  return (words | words << 4) & 0x0F0F0F0F;
}

// In each lane, nibble j of word i changes places with nibble i of word j.
void transpose_nibbles(FourWords (&words)[8]) {
  constexpr std::array<uint32_t, 3> kMasks{0x0F0F0F0F, 0x00FF00FF, 0x0000FFFF};
#pragma GCC unroll 3
  for (int stage = 0; stage < 3; ++stage) {
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) {
      const int step = 1 << stage;
      if ((i & step) != 0) continue;
      const FourWords differing = (words[i] >> 4 * step ^ words[i + step]) & kMasks[stage];
      words[i] ^= differing << 4 * step;
      words[i + step] ^= differing;
    }
  }
}

// Loads `count` words, or four if there are more.
FourWords words_at(const std::byte* from, int64_t count) {
  if (count >= 4) return value_at<FourWords>(from);
  const auto word = [&](int64_t i) { return i < count ? value_at<uint32_t>(from + 4 * i) : 0; };
  return FourWords{word(0), word(1), word(2), 0};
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
        if (p_.layout != Int4Layout::compressed_tensors) codes_of_tile(tile, block, start);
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

  // Returns where the codes of that input begin for the tile's rows.
  const std::byte* codes_of(const Tile& tile, int64_t input) const {
    return p_.layout == Int4Layout::awq ? p_.codes.address(input, tile.rows.begin >> 3)
                                        : p_.codes.address(input >> 3, tile.rows.begin);
  }

  // Each input lies in another page, where the processor does not look ahead by itself. GCC drops a call that
  // only prefetches, unless it is inlined.
  [[gnu::always_inline]] void prefetch(const Tile& tile, int64_t block) const {
    const bool is_awq = p_.layout == Int4Layout::awq;
    const int64_t bytes = is_awq ? tile.rows.size() / 2 : tile.rows.size() * 4;
    const int64_t step = is_awq || !inputs_by_column_.empty() ? 1 : 8;
    const int64_t end = std::min(p_.inputs, (block + 1) * block_.columns);
    for (int64_t column = block * block_.columns; column < end; column += step) {
      const std::byte* codes = codes_of(tile, input_of(column, 0));
      for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch(codes + at, 0, 2);
    }
  }

  // One word of a block for each row of a tile.
  using TileWords = FourWords[kTileRows / 4];

  // Row 8 * k + i, counted from a multiple of 8, has word 8 * awq_nibble(i) + k.
  void awq_words(const Tile& tile, int64_t column, TileWords& out) const {
    const int64_t count = ceil_div(tile.rows.end, 8) - tile.rows.begin / 8;
    std::array<const std::byte*, 8> from;
    for (int j = 0; j < 8; ++j) from[j] = codes_of(tile, input_of(column, j));
    for (int64_t half = 0; 4 * half < count; ++half) {
      FourWords words[8];
      for (int j = 0; j < 8; ++j) words[j] = words_at(from[j] + 16 * half, count - 4 * half);
      transpose_nibbles(words);
      for (int j = 0; j < 8; ++j) out[2 * j + half] = words[j];
    }
  }

  // The rows are in order.
  void gptq_words(const Tile& tile, int64_t column, TileWords& out) const {
    const int64_t count = tile.rows.size();
    // Adds to each row's word what `moved` makes of its stored one, shifted so that nibble j's input is
    // lowest.
    const auto add = [&](int j, const auto& moved) {
      const int64_t input = input_of(column, j);
      const std::byte* from = codes_of(tile, input);
      const auto shift = static_cast<uint32_t>(input & 7) * 4;
      for (int64_t i = 0; 4 * i < count; ++i)
        out[i] = (j == 0 ? FourWords{} : out[i]) | moved(words_at(from + 16 * i, count - 4 * i) >> shift);
    };
    if (inputs_by_column_.empty()) {
      for (int j = 0; j < 2; ++j) add(j, [j](FourWords words) { return spread_nibbles(words) << 4 * j; });
    } else {
      for (int j = 0; j < 8; ++j) add(j, [j](FourWords words) { return (words & 15) << 4 * j; });
    }
  }

  void codes_of_tile(const Tile tile, int64_t block, std::byte* out) const {
    prefetch(tile, block + 1);
    const bool is_awq = p_.layout == Int4Layout::awq;
    const int64_t count = block_.columns / 8;
    TileWords words[block_info(BlockType::int4_128).columns / 8];
    for (int64_t word = 0; word < count; ++word) {
      const int64_t column = block * block_.columns + (4 * word & -run_) + 4 * word;
      is_awq ? awq_words(tile, column, words[word]) : gptq_words(tile, column, words[word]);
    }
    for (int64_t i = 0; i < tile.rows.size(); ++i, out += tile.row_bytes) {
      __builtin_prefetch(out + 128, 1);  // the rows are too many for the processor to follow
      const uint64_t row = tile.rows.begin % 8 + i;
      const auto* own =
          reinterpret_cast<const std::byte*>(words) + 4 * (is_awq ? 8 * awq_nibble(row) + row / 8 : i);
      for (int64_t word = 0; word < count; ++word)
        std::memcpy(out + 4 * word, own + word * sizeof(TileWords), 4);
    }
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
