// The parts of tensor parallelism that need no second process.

#include <gmock/gmock.h>

#include <numeric>

#include "core/error.h"
#include "engine/harness.h"
#include "farspan/footprint.h"
#include "models/head_sharding.h"
#include "parallel/ranks/protocol.h"

namespace farspan {
namespace {

using testing::ElementsAre;

TEST(Sharding, CoversEachIndexOnce) {
  for (const int64_t count : {1, 7, 64, 101}) {
    for (const int64_t ranks : {1, 2, 3, 8}) {
      int64_t next = 0;
      for (int64_t rank = 0; rank < ranks; ++rank) {
        const Interval own = Sharding{rank, ranks}.of(count, 4);
        EXPECT_EQ(own.begin, std::exchange(next, own.end));
        EXPECT_TRUE(own.end % 4 == 0 || own.end == count);
      }
      EXPECT_EQ(next, count);
    }
  }
}

TEST(HeadSharding, RepeatsKvHeadsWhereRanksOutnumberThem) {
  EXPECT_THAT(HeadSharding::of({5, 8}, 64, 4).kv, ElementsAre(2));
  EXPECT_THAT(HeadSharding::of({1, 2}, 64, 4).kv, ElementsAre(2, 3));
  EXPECT_THAT(HeadSharding::of({0, 2}, 6, 3).kv, ElementsAre(0, 0, 1));
  EXPECT_TRUE(refuses([] { HeadSharding::of({0, 2}, 9, 3); }, {"1, 3, 9"}));
}

TEST(Wire, CarriesNestedValuesAndRefusesAStump) {
  const Update sent{.request = 7,
                    .token = 3,
                    .logprobs = {{3, -0.5F}},
                    .prompt_logprobs = {{}, {{1, -2.0F}}},
                    .error = "why"};
  const Message message = encode(sent);
  const auto received = decode<Update>(message);
  EXPECT_EQ(received.token, sent.token);
  EXPECT_EQ(received.prompt_logprobs, sent.prompt_logprobs);
  EXPECT_EQ(encode(received), message);
  for (size_t size = 0; size < message.size(); ++size)
    EXPECT_THROW(decode<Update>(std::span(message).first(size)), std::runtime_error);
}

// Rank 0 of 4, to which the other ranks echo its own values.
class Listening final : public Collectives {
 public:
  const RankInfo& rank_info() const override { return rank_info_; }
  bool all(bool holds) override { return holds; }
  void broadcast(Message& /*message*/) override {}
  std::vector<Message> gather(Message own) override { return {own, own, own, own}; }
  std::unique_ptr<Exchange> open_exchange(Backend& /*backend*/) override {
    return std::make_unique<Counting>(bytes_sent);
  }

  int64_t bytes_sent = 0;  // what the exchange has sent

 private:
  struct Counting final : Exchange {
    explicit Counting(int64_t& total) : bytes(total) {}
    Sharding sharding() const override { return {0, 4}; }
    void all_gather(const float* /*own*/, float* all, int64_t count) override { send(all, count); }
    void all_to_all(const float* /*from*/, float* to, int64_t count) override { send(to, count); }
    void send(float* received, int64_t count) {
      std::fill_n(received, 4 * count, 1.0F);
      bytes += 3 * count * int64_t{sizeof(float)};
    }
    int64_t& bytes;
  };

  RankInfo rank_info_{{0, 4}};
};

TEST(Footprint, CountsTheBytesThatARankSends) {
  for (const Family family : {Family::qwen3_moe, Family::deepseek_v32, Family::deepseek_v4}) {
    const TinyCheckpoint checkpoint(family);
    const EngineOptions options{.threads = 1, .tensor_parallel_size = 4};
    Listening others;
    ProcessGroup process_group(others);
    Runner runner(checkpoint.path(), options, {}, process_group);
    Scheduler scheduler(runner.scheduler_options());
    const auto bytes_a_token = [&](int64_t tokens) {
      scheduler.add(tokens, tiny_tokens(tokens), tokens - 1);
      const StepPlan plan = scheduler.plan();
      runner.run(plan, {[](std::span<const LogitsRow>) {}}, [] {}, {});
      scheduler.remove(tokens);
      return std::exchange(others.bytes_sent, 0) / std::ssize(plan.batch.tokens);
    };
    const Footprint planned = footprint(checkpoint.path(), 400, options);
    EXPECT_EQ(planned.decode_bytes_sent, bytes_a_token(1) + ceil_div(kTinyVocabulary, 4) * 4);
    EXPECT_EQ(planned.prefill_bytes_sent, bytes_a_token(400));
  }
}

}  // namespace
}  // namespace farspan
