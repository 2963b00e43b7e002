// The public header alone. Every buffer has just the size that it needs, so the sanitizers see any stray
// read. tests/python/ops checks the values far more widely.

#include "farspan/kernels.h"

#include <gmock/gmock.h>

#include <array>
#include <cmath>
#include <numeric>
#include <vector>

#include "support/refuses.h"

namespace farspan {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::FloatNear;
using testing::Pointwise;

using Floats = std::vector<float>;
using Ints = std::vector<int32_t>;

Tensor view(const Floats& values, const Shape& shape) {
  return Tensor::dense(values.data(), DType::f32, shape);
}
Tensor view(const Ints& values, const Shape& shape) {
  return Tensor::dense(values.data(), DType::i32, shape);
}

// One sequence in pages of two rows, last page first.
class OneSequence {
 public:
  OneSequence(int32_t length, int32_t queries)
      : table_((length + 1) / 2), length_{length}, queries_{queries} {
    std::iota(table_.rbegin(), table_.rend(), 0);
  }
  int64_t pages() const { return std::ssize(table_); }
  PagedBatch batch() const { return {view(table_, {1, pages()}), view(length_, {1}), view(queries_, {1})}; }

 private:
  Ints table_;
  Ints length_;
  Ints queries_;
};

TEST(Kernels, PagedAttentionMergesWithAnotherPartAndASink) {
  Kernels kernels({.threads = 2});
  const OneSequence sequence(3, 1);
  const Floats q{1};
  const Floats keys{std::log(3.0F), NAN, 0, std::log(2.0F)};  // weights of 1, 2 and 3
  const Floats values{30, NAN, 6, 12};
  Floats out(1);
  Floats lse(1);
  const AttentionResult result{view(out, {1, 1, 1}), view(lse, {1, 1})};
  kernels.paged_attention({.q = view(q, {1, 1, 1}),
                           .k_cache = view(keys, {2, 2, 1, 1}),
                           .v_cache = view(values, {2, 2, 1, 1}),
                           .batch = sequence.batch()},
                          result);
  EXPECT_NEAR(out[0], 20, 1e-4);
  EXPECT_NEAR(lse[0], std::log(6.0F), 1e-5);

  const Floats other{40};
  const Floats log_two{std::log(2.0F)};
  const std::array parts{result, AttentionResult{view(other, {1, 1, 1}), view(log_two, {1, 1})}};
  Floats merged(1);
  kernels.merge(parts, {view(merged, {1, 1, 1})}, view(log_two, {1}));
  EXPECT_NEAR(merged[0], (6 * 20 + 2 * 40) / 10.0, 1e-4);
}

TEST(Kernels, MlaTakesIndicesAsGiven) {
  const OneSequence sequence(3, 2);
  const Floats q_nope(4);
  const Floats q_rope{1, 1};
  const Floats latents{8, 80, NAN, NAN, 4, 40, NAN, NAN};
  const Floats ropes{std::log(2.0F), NAN, 0, NAN};
  const Ints indices{0, -1, 2, 0, -1, -1, -1, -1};
  Floats out(4, NAN);
  Kernels().mla_attention({.q_nope = view(q_nope, {2, 1, 2}),
                           .q_rope = view(q_rope, {2, 1, 1}),
                           .latent_cache = view(latents, {2, 2, 1, 2}),
                           .rope_cache = view(ropes, {2, 2, 1, 1}),
                           .batch = sequence.batch(),
                           .scale = 1,
                           .indices = view(indices, {2, 4})},
                          {view(out, {2, 1, 2})});
  EXPECT_THAT(out, Pointwise(FloatNear(1e-4F), Floats{6, 60, 0, 0}));
}

TEST(Kernels, Fp8PagesAreWrittenGatheredAndAttendedTo) {
  Kernels kernels;
  // Five tokens, whose rows are worth 1 to 5, serve as the window. The first two also serve as the entries.
  const OneSequence written(5, 5);
  Floats rows;
  for (const float value : {1, 2, 3, 4, 5}) rows.insert(rows.end(), 512, value);
  std::vector<uint8_t> bytes(size_t{3} * 2 * 584, 0xFF);
  const Fp8Pages pages =
      Fp8Pages::from_bytes(Tensor::dense(bytes.data(), DType::u8, {3, 2, 584}), Fp8Layout::v4, 2);
  kernels.write_rows(pages, written.batch(), view(rows, {5, 512}));

  const Ints all{0, 1, 2, 3, 4};
  Floats gathered(rows.size());
  kernels.gather(pages, written.batch().block_table[0], view(all, {5}), view(gathered, {5, 512}));
  EXPECT_EQ(gathered, rows);

  const OneSequence last(5, 1);
  const std::vector<uint16_t> q(512);
  const Floats sink{0};
  Floats out(512);
  kernels.compressed_attention({.q = Tensor::dense(q.data(), DType::bf16, {1, 1, 512}),
                                .entries = pages,
                                .window = pages,
                                .window_table = last.batch().block_table,
                                .batch = last.batch(),
                                .ratio = 2,
                                .window_size = 3,
                                .sink = view(sink, {1})},
                               {view(out, {1, 1, 512})});
  EXPECT_THAT(out, Each(FloatNear((1 + 2 + 3 + 4 + 5) / 6.0F, 1e-3F)));
}

TEST(Kernels, IndexTopkIsCausalAndBreaksTiesDownwards) {
  const OneSequence sequence(5, 5);
  const Floats ones(5, 1);
  const Floats keys{9, NAN, 3, 3, -7, 3};
  Ints out(10);
  Kernels().index_topk({.q = view(ones, {5, 1, 1}),
                        .weights = view(ones, {5, 1}),
                        .key_cache = view(keys, {3, 2, 1}),
                        .batch = sequence.batch()},
                       view(out, {5, 2}));
  EXPECT_THAT(out, ElementsAre(0, -1, 0, 1, 1, 2, 1, 2, 1, 4));
}

TEST(Kernels, AGpuThatCannotBeUsedIsRefusedAndTheCpuStillRuns) {
  Kernels kernels;
  const OneSequence sequence(1, 1);
  const Floats row{5};
  Floats page(2);
  const auto write = [&](const std::optional<CudaStream>& stream) {
    kernels.write_rows(view(page, {1, 2, 1}), sequence.batch(), view(row, {1, 1}), stream);
  };
  EXPECT_TRUE(refuses([&] { write(CudaStream{.gpu = 99}); }, {"CUDA"}));
  write({});
  EXPECT_THAT(page, ElementsAre(5, 0));
}

// What Python cannot get wrong, since it makes the results itself.
TEST(Kernels, ABadResultIsRefusedBeforeAnythingIsWritten) {
  Kernels kernels;
  const OneSequence sequence(2, 2);
  const Floats ones(2, 1);
  const Tensor q = view(ones, {2, 1, 1});
  const Tensor cache = view(ones, {1, 2, 1, 1});
  Floats out(2, 7);
  const Tensor good = view(out, {2, 1, 1});
  const auto attend = [&](const AttentionResult& result) {
    return [&, result] { kernels.paged_attention({q, cache, cache, sequence.batch()}, result); };
  };
  EXPECT_TRUE(refuses(attend({}), {"out", "got none"}));
  EXPECT_TRUE(refuses(attend({view(out, {1, 1, 2})}), {"out", "[2, 1, 1]", "[1, 1, 2]"}));
  EXPECT_TRUE(refuses(attend({{out.data(), DType::f32, {2, 1, 1}, {0, 1, 1}}}), {"out", "stride"}));
  EXPECT_TRUE(refuses(attend({good, Tensor::dense(out.data(), DType::f16, {2, 1})}), {"lse", "float32"}));
  const IndexTopkArguments indexer{q, view(ones, {2, 1}), cache, sequence.batch()};
  EXPECT_TRUE(refuses([&] { kernels.index_topk(indexer, view(out, {2, 1})); }, {"out", "int32"}));
  EXPECT_TRUE(refuses([&] { kernels.merge({}, {good}); }, {"outs"}));
  EXPECT_TRUE(refuses([] { Kernels({.threads = 0}); }, {"threads"}));
  EXPECT_THAT(out, Each(7));
}

}  // namespace
}  // namespace farspan
