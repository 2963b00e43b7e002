#pragma once

// Quantised weights as rows of whole blocks in one of the GPU's codecs. FP8 gets blocks of its own, and FP4
// becomes MXFP4.

#include <optional>
#include <vector>

#include "formats/weight.h"

namespace farspan::cuda {

struct BlockRows {
  int blocks = 0;  // blocks in one row
  std::vector<std::byte> bytes;
  std::vector<float> factors;  // one for each row; NaN if any of the row's codes is NaN
};

// Each takes a weight that is quantised.
int codec_of(const Weight& weight);
BlockRows block_rows_of(const Weight& weight);
// Gives the input that each column of the blocks stands for, or -1. It is empty if the inputs come first, in
// order.
std::vector<int32_t> sources_of(const Weight& weight);
// The tensor is absent if the weight's type has no code book.
Tensor code_book_of(const Weight& weight);

}  // namespace farspan::cuda
