// Tracks with sliding windows in packed pages, through the page manager, the page store and track handles.

#include "backends/paged_case.h"
#include "cache/page_store.h"

namespace farspan::test {
namespace {

// One full track and two with windows, of which one is shorter than a block. All get the same rows.
class MixedCache {
 public:
  static constexpr Heads kHeads{4, 2, 24, 16};
  // The windows' tables leave out the start of the sequence before it ends.
  static constexpr int32_t kLength = kWindowAlignment + 200;
  static constexpr std::array<int32_t, 3> kWindows{kLength, 100, 7};
  using Results = std::array<Values, kWindows.size()>;

  MixedCache(Backend& backend, CacheFormat format, int64_t chunk)
      : ops_(backend),
        chunk_(chunk),
        layout_(backend.page_rules(), specs(), track_formats(specs(), format), 32),
        manager_({.pages = 2 * ceil_div(kLength, 32),
                  .page_tokens = 32,
                  .windows = layout_.windows,
                  .window_load = {.sequences = 1, .step_tokens = chunk, .snapshots = 4}}),
        store_(layout_, manager_.options(), {}, {}) {}

  // Returns the attention of each track for the tokens whose rows were not cached yet.
  Results prefill(const SequenceCase& one) {
    std::vector<int32_t> tokens(kLength);
    std::iota(tokens.begin(), tokens.end(), 0);
    SequencePages sequence = manager_.acquire({tokens}, kLength).value();
    store_.copy(manager_.take_copies());
    Results results;
    for (int64_t begin = sequence.committed; begin < kLength; begin += chunk_) {
      const int64_t end = std::min<int64_t>(begin + chunk_, kLength);
      manager_.windows().extend(sequence.windows, begin, end, end);
      const std::vector<int32_t> positions(tokens.begin() + begin, tokens.begin() + end);
      const WindowManager::Span span{&sequence.windows, begin, end};
      const Batch batch{positions,
                        positions,
                        {0, static_cast<int32_t>(end - begin)},
                        sequence.pages,
                        std::ssize(sequence.pages),
                        manager_.windows().tables({&span, 1})};
      const auto scope = ops_.scope();
      const auto keep = [&](std::span<const int32_t> values, const Shape& shape) {
        return ops_.integers(values, shape);
      };
      store_.run_step(ops_, batch, keep, [&](std::span<TrackHandle> tracks) {
        for (size_t i = 0; i < tracks.size(); ++i) {
          tracks[i].append(one.keys.slice(0, begin, end), one.values.slice(0, begin, end));
          const Partial partial = ops_.empty_partial({end - begin, kHeads.query, kHeads.value_width});
          tracks[i].attend(one.queries.slice(0, begin, end), 1 / std::sqrt(float{kHeads.key_width}), partial);
          std::ranges::copy(values_of(ops_.finish(partial)), std::back_inserter(results[i]));
        }
      });
      manager_.commit(sequence, std::span(tokens).first(end));
      manager_.windows().slide(sequence.windows, end);
    }
    manager_.release(sequence);
    return results;
  }

 private:
  static std::vector<TrackSpec> specs() {
    std::vector<TrackSpec> all(kWindows.size(), {kHeads.kv, kHeads.key_width, kHeads.value_width});
    for (size_t i = 1; i < all.size(); ++i) all[i].window = Window::of_last(kWindows[i]);
    return all;
  }

  Ops ops_;
  int64_t chunk_;
  CacheLayout layout_;
  PageManager manager_;
  PageStore store_;
};

FARSPAN_SUITE_OVER(PackedWindows, cpu_variants_of_all_formats);

SequenceCase windowed_case(Workbench& bench, int32_t window) {
  bench.random().seed(1);  // every window gets the same rows
  return causal_case(bench, MixedCache::kHeads, MixedCache::kLength, MixedCache::kLength, window);
}

TEST_P(PackedWindows, MatchTheReference) {
  const auto results = MixedCache(*tuned, GetParam().cache, 300).prefill(windowed_case(bench, 1));
  for (size_t track = 1; track < results.size(); ++track) {
    const Values expected = attend_paged(*reference, {windowed_case(bench, MixedCache::kWindows[track])});
    EXPECT_LT(relative_error(results[track], expected), tolerance()) << track;
  }
}

TEST_P(PackedWindows, HaveTheBitsOfAFullTrackForAnyChunking) {
  MixedCache::Results expected;
  for (size_t track = 0; track < expected.size(); ++track)
    expected[track] = attend_paged(*tuned, {windowed_case(bench, MixedCache::kWindows[track])},
                                   {.format = GetParam().cache});
  const SequenceCase one = windowed_case(bench, 1);
  for (const int64_t chunk : {1, 37, MixedCache::kLength}) {
    MixedCache cache(*tuned, GetParam().cache, chunk);
    const auto first = cache.prefill(one);
    const auto resumed = cache.prefill(one);  // from a window snapshot, at the last whole page
    for (size_t track = 0; track < expected.size(); ++track) {
      SCOPED_TRACE(testing::Message() << "chunk " << chunk << ", track " << track);
      EXPECT_TRUE(same_bits(first[track], expected[track]));
      const int64_t rest =
          MixedCache::kLength % 32 * MixedCache::kHeads.query * MixedCache::kHeads.value_width;
      EXPECT_TRUE(same_bits(resumed[track], {expected[track].end() - rest, expected[track].end()}));
    }
  }
}

}  // namespace
}  // namespace farspan::test
