// Writes three tokens into a paged cache, attends to them from the last one, and prints the result.

#include <farspan/kernels.h>

#include <array>
#include <cstdint>
#include <iostream>

int main() {
  using farspan::DType;
  using farspan::Tensor;

  // Four pages of two rows, with one head of two channels. The sequence has pages 3 and 1.
  std::array<float, 16> key_memory{};
  std::array<float, 16> value_memory{};
  const Tensor k_cache = Tensor::dense(key_memory.data(), DType::f32, {4, 2, 1, 2});
  const Tensor v_cache = Tensor::dense(value_memory.data(), DType::f32, {4, 2, 1, 2});
  const std::array<int32_t, 2> pages{3, 1};
  const Tensor block_table = Tensor::dense(pages.data(), DType::i32, {1, 2});
  const std::array<int32_t, 2> counts{3, 1};
  const Tensor three = Tensor::dense(&counts[0], DType::i32, {1});
  const Tensor one = Tensor::dense(&counts[1], DType::i32, {1});

  farspan::Kernels kernels;
  const std::array<float, 6> keys{1, 0, 0, 1, 1, 0};
  const std::array<float, 6> values{1, 10, 100, 100, 3, 30};
  const farspan::PagedBatch prefill{.block_table = block_table, .seq_lens = three, .query_lens = three};
  kernels.write_rows(k_cache, prefill, Tensor::dense(keys.data(), DType::f32, {3, 1, 2}));
  kernels.write_rows(v_cache, prefill, Tensor::dense(values.data(), DType::f32, {3, 1, 2}));

  // The query matches the first key and the last alike, so it gets the mean of their values.
  const std::array<float, 2> query{50, 0};
  std::array<float, 2> out{};
  kernels.paged_attention({.q = Tensor::dense(query.data(), DType::f32, {1, 1, 2}),
                           .k_cache = k_cache,
                           .v_cache = v_cache,
                           .batch = {.block_table = block_table, .seq_lens = three, .query_lens = one}},
                          {.out = Tensor::dense(out.data(), DType::f32, {1, 1, 2})});
  std::cout << out[0] << ' ' << out[1] << '\n';
}
