// Runs a case of workload.py on llama.cpp's or ik_llama.cpp's library and prints the times as llama-bench
// does, or writes the logits of given tokens. llama_build.py compiles this against the peer's llama.h.
//
//   llama_driver kind={prefill,start,decode,concurrent,batch,logits} NAME=VALUE...

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <functional>
#include <iterator>
#include <string>
#include <vector>

#include "llama_session.h"

namespace farspan::bench {
namespace {

constexpr int kBlock = 32;
constexpr int kWarmUp = 512;
constexpr int kPadding = 256;  // of a sequence's cells

void append_prompt(std::vector<Row>& rows, const Session& session, int sequence, int begin, int end) {
  for (int position = begin; position < end; ++position)
    rows.push_back({std::rand() % session.vocabulary(), position, sequence, position == end - 1});
}

void compute_random(Session& session, int begin, int end, bool all_logits = false) {
  std::vector<Row> rows;
  append_prompt(rows, session, 0, begin, end);
  for (Row& row : rows) row.wants_logits |= all_logits;
  session.compute(rows);
}

// Repeats for as long as another run fits in the patience.
void print_times(const Options& options, const std::function<void()>& reset,
                 const std::function<void()>& run) {
  const std::chrono::seconds patience(options.number("patience"));
  std::chrono::nanoseconds total{};
  std::string samples;
  for (int done = 1; done <= options.number("repeats"); ++done) {
    reset();
    const auto begin = std::chrono::steady_clock::now();
    run();
    const std::chrono::nanoseconds time = std::chrono::steady_clock::now() - begin;
    samples += (done > 1 ? ", " : "") + std::to_string(time.count());
    total += time;
    if (total + total / done > patience) break;
  }
  std::printf("{\"samples_ns\": [%s]}\n", samples.c_str());
  std::fflush(stdout);
}

void time_prefill(const Options& options) {
  const int tokens = options.number("tokens");
  Session session(options, {.tokens = tokens + kPadding});
  if (options.text("kind") != "start") compute_random(session, 0, std::min(tokens, kWarmUp));
  print_times(
      options, [&] { session.truncate(0, 0); },
      [&] { compute_random(session, 0, tokens, options.on("all logits")); });
}

// Sequence 0 gets `depth` cells, with copies of one short prompt's rows. All are at positions below kBlock
// and so visible to what follows, which costs the same as after a prefill.
void fill(Session& session, int depth) {
  // What is saved may also hold a recurrent state, whose size is fixed.
  compute_random(session, 0, kBlock / 2);
  const size_t half = session.saved_size(0);
  compute_random(session, kBlock / 2, kBlock);
  const std::vector<uint8_t> block = session.save(0);
  for (int filled = kBlock; filled < depth; filled += kBlock) {
    session.restore(block, 1);
    session.share(1, 0, std::min(kBlock, depth - filled));
    session.truncate(1, 0);
  }
  const double cell_bytes = 2 * static_cast<double>(block.size() - half) / kBlock;
  const double cells = kBlock + static_cast<double>(session.saved_size(0) - block.size()) / cell_bytes;
  check(cells > 0.98 * depth && cells < 1.02 * std::max(depth, kBlock), "filling the cache");
}

void time_decode(const Options& options) {
  const int depth = options.number("depth");
  const int tokens = options.number("tokens");
  const int length = depth + tokens * options.number("repeats");
  Session session(options, {.tokens = length + kPadding, .sequences = 2});
  if (depth > 0) fill(session, depth);
  int position = depth > 0 ? kBlock : 0;
  const auto decode = [&](int count) {
    for (const int end = position + count; position < end; ++position)
      compute_random(session, position, position + 1);
  };
  // A recurrent state cannot go back, so at depth each repeat goes on from the last.
  const auto reset = [&] {
    if (depth == 0) session.truncate(0, position = 0);
  };
  decode(1);
  print_times(options, reset, [&] { decode(tokens); });
}

void time_concurrent(const Options& options) {
  const int requests = options.number("requests");
  const int tokens = options.number("tokens");
  int position = options.number("depth");
  const int length = position + 1 + tokens * options.number("repeats");
  Session session(options, {.tokens = requests * length + kPadding, .sequences = requests, .unified = false});
  const auto step = [&](int begin, int end) {
    std::vector<Row> rows;
    for (int request = 0; request < requests; ++request) append_prompt(rows, session, request, begin, end);
    session.compute(rows);
  };
  const auto decode = [&](int count) {
    for (const int end = position + count; position < end; ++position) step(position, position + 1);
  };
  step(0, position);
  decode(1);
  print_times(
      options, [] {}, [&] { decode(tokens); });
}

// Greedily. Each prompt lies in one piece in the cache, as in llama-server.
void generate(Session& session, int requests, int prompt_tokens, int new_tokens) {
  std::vector<Row> rows;
  for (int request = 0; request < requests; ++request)
    append_prompt(rows, session, request, 0, prompt_tokens);
  for (int step = 0; step < new_tokens; ++step) {
    session.compute(rows);
    std::vector<Row> next;
    for (int i = 0; i < std::ssize(rows); ++i) {
      if (!rows[i].wants_logits) continue;
      const std::span<const float> logits = session.logits(i);
      const auto best = static_cast<llama_token>(std::ranges::max_element(logits) - logits.begin());
      next.push_back({best, rows[i].position + 1, rows[i].sequence, true});
    }
    rows = next;
  }
}

void time_batch(const Options& options) {
  const int requests = options.number("requests");
  const int depth = options.number("depth");
  const int tokens = options.number("tokens");
  Session session(
      options, {.tokens = requests * (depth + tokens) + kPadding, .sequences = requests, .unified = false});
  generate(session, 1, depth, 2);
  const auto clear = [&] {
    for (int request = 0; request < requests; ++request) session.truncate(request, 0);
  };
  print_times(options, clear, [&] { generate(session, requests, depth, tokens); });
}

// From a file of token ids as text, to one of float32 [tokens, vocabulary].
void write_logits(const Options& options) {
  std::ifstream input(options.text("ids"));
  std::vector<Row> rows;
  for (llama_token token = 0; input >> token;)
    rows.push_back({token, static_cast<int>(rows.size()), 0, true});
  Session session(options, {.tokens = static_cast<int>(rows.size()) + kPadding});
  session.compute(rows);
  std::ofstream output(options.text("logits"), std::ios::binary);
  for (const Row& row : rows) {
    const std::span<const float> logits = session.logits(row.position);
    output.write(reinterpret_cast<const char*>(logits.data()),
                 static_cast<std::streamsize>(logits.size_bytes()));
  }
  check(output.flush().good(), "writing the logits");
}

}  // namespace
}  // namespace farspan::bench

int main(int argc, char** argv) {
  using namespace farspan::bench;
  const std::map<std::string, void (*)(const Options&)> kinds{
      {"prefill", time_prefill},       {"start", time_prefill}, {"decode", time_decode},
      {"concurrent", time_concurrent}, {"batch", time_batch},   {"logits", write_logits}};
  try {
    const Options options(std::span(argv, argc).subspan(1));
    kinds.at(options.text("kind"))(options);
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "llama_driver: %s\n", error.what());
    return 1;
  }
}
