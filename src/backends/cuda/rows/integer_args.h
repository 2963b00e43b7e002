#pragma once

// The arguments of the kernels that narrow and check a caller's integers.

#include "backends/cuda/device/kernel_views.h"

namespace farspan::cuda {

struct IntegerCopyArgs {
  const void* from = nullptr;
  bool wide = false;  // int64, or else int32
  int64_t row_stride = 0;
  int64_t column_stride = 0;
  int64_t rows = 0;
  int64_t columns = 0;
  Rows<int32_t> out;
  int64_t out_columns = 0;
};

struct ListCheckArgs {
  Rows<const int32_t> indices;
  int tokens = 0;
  int width = 0;
  SequencesView sequences;
  const int32_t* rows = nullptr;  // [S]
  uint32_t table_columns = 0;
  uint32_t page_rows = 0;
  uint32_t pages = 0;
  int32_t* fault = nullptr;  // set to 1, or left
};

void launch_copy_integers(const IntegerCopyArgs& args, Stream stream);
void launch_check_lists(const ListCheckArgs& args, Stream stream);

}  // namespace farspan::cuda
