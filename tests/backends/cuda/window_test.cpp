// Tracks with sliding windows in packed pages on a GPU: resident, in graphs, and through the slots of
// offload.

#include <map>

#include "backends/cuda/cuda_backend.h"
#include "backends/cuda/harness.h"
#include "backends/paged_case.h"
#include "cache/page_store.h"
#include "ops/host_copy.h"

namespace farspan::test {
namespace {

// The windows' tables leave out the start of the sequence before it ends.
constexpr int32_t kLength = kWindowAlignment + 130;
constexpr std::array<int32_t, 2> kWindows{100, 7};  // the second is shorter than a block
constexpr int64_t kPageTokens = 32;
using Results = std::array<Values, kWindows.size()>;

struct Way {
  int64_t chunk = kLength;
  bool decodes = false;  // where each table leaves out its first rows
  int64_t slots = 0;
};

// One full track, and one for each window. All get the same rows.
class WindowedCache {
 public:
  WindowedCache(const SequenceCase& one, CacheFormat format, const Way& way)
      : one_(one),
        way_(way),
        backend_(make_cuda_backend({.exact = format == CacheFormat::float32})),
        device_(*backend_->device()),
        ops_(*backend_),
        layout_(backend_->page_rules(), specs(), track_formats(specs(), format), kPageTokens),
        manager_({.pages = 2 * ceil_div(kLength, kPageTokens),
                  .page_tokens = kPageTokens,
                  .windows = layout_.windows,
                  .window_load = {.sequences = 1, .step_tokens = way.chunk, .snapshots = 4}}) {
    for (const TrackLayout& track : layout_.tracks) EXPECT_TRUE(track.packed);
    device_.enter([&] {
      store_.emplace(layout_, manager_.options(), TierSizes{}, Placement{&device_, way.slots});
    });
  }

  // Returns the attention of each window for the tokens whose rows were not cached yet.
  Results run() {
    std::vector<int32_t> tokens(kLength);
    std::iota(tokens.begin(), tokens.end(), 0);
    SequencePages sequence = manager_.acquire({tokens}, kLength).value();
    Results results;
    device_.enter([&] {
      store_->copy(manager_.take_copies());
      for (int64_t begin = sequence.committed, end = 0; begin < kLength; begin = end) {
        end = end_of_step(begin);
        manager_.windows().extend(sequence.windows, begin, end, end);
        const std::vector<int32_t> positions(tokens.begin() + begin, tokens.begin() + end);
        const WindowManager::Span span{&sequence.windows, begin, end};
        step({positions,
              positions,
              {0, static_cast<int32_t>(end - begin)},
              sequence.pages,
              std::ssize(sequence.pages),
              manager_.windows().tables({&span, 1})},
             results);
        manager_.commit(sequence, std::span(tokens).first(end));
        manager_.windows().slide(sequence.windows, end);
      }
    });
    manager_.release(sequence);
    return results;
  }

 private:
  std::vector<TrackSpec> specs() const {
    std::vector<TrackSpec> all(kWindows.size() + 1,
                               {one_.keys.shape[1], one_.keys.shape[2], one_.values.shape[2]});
    for (size_t i = 0; i < kWindows.size(); ++i) all[i].window = Window::of_last(kWindows[i]);
    return all;
  }

  int64_t end_of_step(int64_t begin) const {
    int64_t end = std::min<int64_t>(begin + way_.chunk, kLength);
    for (const int64_t window : kWindows) {
      const int64_t first_decode = kWindowAlignment + window - 6;
      if (way_.decodes && begin < first_decode + 12) end = std::min(end, std::max(first_decode, begin + 1));
    }
    return end;
  }

  // A decode's tensors lie where those of an earlier one did, if their tables are as wide.
  void step(const Batch& batch, Results& results) {
    const auto scope = ops_.scope();
    const auto keep = [&](std::span<const int32_t> values, const Shape& shape) {
      return ops_.integers(values, shape);
    };
    store_->run_step(ops_, batch, keep, [&](std::span<TrackHandle> tracks) {
      const int64_t begin = batch.positions[0];
      const int64_t tokens = std::ssize(batch.positions);
      const auto uploaded = [&](const Tensor& all) {
        const Tensor rows = all.slice(0, begin, begin + tokens);
        const Tensor copy = ops_.zeros(rows.shape);
        device_.upload(copy.data, rows.data, rows.bytes());
        return copy;
      };
      const Tensor queries = uploaded(one_.queries);
      const Tensor keys = uploaded(one_.keys);
      const Tensor values = uploaded(one_.values);
      const Tensor out = ops_.zeros({kWindows.size(), tokens, queries.shape[1], values.shape[2]});
      const auto forward = [&] {
        for (const TrackHandle& track : tracks) track.append(keys, values);
        const float scale = 1 / std::sqrt(static_cast<float>(keys.shape[2]));
        for (int64_t i = 0; i < out.shape[0]; ++i)
          device_.copy(out[i].data, tracks[i].attention(queries, scale).data, out[i].bytes());
      };
      const auto [graph, is_new] =
          graphs_.try_emplace({tokens, batch.windows[0].width, batch.windows[1].width});
      if (is_new || tokens > 1 || way_.slots > 0) {
        forward();
      } else {
        if (!graph->second) graph->second = device_.record(forward);
        graph->second->replay();
      }
      const HostCopy on_host(&device_, out);
      for (int64_t i = 0; i < out.shape[0]; ++i)
        std::ranges::copy(values_of((*on_host)[i]), std::back_inserter(results[i]));
    });
  }

  const SequenceCase& one_;
  Way way_;
  std::unique_ptr<Backend> backend_;
  Device& device_;
  Ops ops_;
  CacheLayout layout_;
  PageManager manager_;
  std::optional<PageStore> store_;
  std::map<std::array<int64_t, 3>, std::unique_ptr<Recording>> graphs_;
};

class CudaPackedWindows : public CudaTest {
 protected:
  void check(const Heads& heads, CacheFormat format, double tolerance) {
    const auto case_with = [&](int32_t window) {
      bench.random().seed(1);  // every window gets the same rows
      return causal_case(bench, heads, kLength, kLength, window);
    };
    const SequenceCase one = case_with(1);
    const Results whole = WindowedCache(one, format, {}).run();
    for (size_t i = 0; i < kWindows.size(); ++i)
      EXPECT_LT(relative_error(whole[i], attend_paged(*reference, {case_with(kWindows[i])})), tolerance) << i;

    for (const int64_t slots : {0, 2}) {
      SCOPED_TRACE(testing::Message() << slots << " slots");
      const cuda::simulator::Counts before = cuda::simulator::counts();
      WindowedCache cache(one, format, {.chunk = 301, .decodes = true, .slots = slots});
      const Results first = cache.run();
      const Results resumed = cache.run();  // from a window snapshot, at the last whole page
      const int64_t captures = cuda::simulator::counts().captures - before.captures;
      EXPECT_EQ(cuda::simulator::counts().replays - before.replays > captures, slots == 0);
      for (size_t i = 0; i < kWindows.size(); ++i) {
        EXPECT_TRUE(same_bits(first[i], whole[i])) << i;
        const int64_t rest = kLength % kPageTokens * heads.query * heads.value_width;
        EXPECT_TRUE(same_bits(resumed[i], {whole[i].end() - rest, whole[i].end()})) << i;
      }
    }
  }
};

TEST_F(CudaPackedWindows, MatchTheReferenceAndKeepTheirBits) {
  check({2, 1, 24, 16}, CacheFormat::bits16, kTolerance);
}

TEST_F(CudaPackedWindows, DoSoInFloat32) { check({1, 1, 8, 8}, CacheFormat::float32, 1e-5); }

TEST_F(CudaPackedWindows, DoSoWithRealHeads) {
  if (cuda::simulator::is_present()) GTEST_SKIP() << "too large for the simulator";
  for (const int64_t width : {64, 128, 256}) check({8, 2, width, width}, CacheFormat::bits16, kTolerance);
}

}  // namespace
}  // namespace farspan::test
