#pragma once

// The arguments of the kernels that score keys and select the top k, and the calls that launch them. None
// takes an empty batch.
//
// Work goes in rounds, each of some tokens and some keys. A round lists each token's entries in the order of
// their rows: those that the TopK already holds, then one for each key that the token sees. It then puts the
// best k back into the TopK.

#include "backends/cuda/device/channel_views.h"

namespace farspan::cuda {

struct TopKView {
  Rows<float> scores;
  Rows<int32_t> rows;
  int k = 0;
};

// Candidates [tokens, n]. A sort key is a score as an integer, and the smallest is the best.
struct Entries {
  Rows<uint32_t> sort_keys;
  Rows<int32_t> rows;
};

// A `token` counts from first_token, here and in every view that goes with a round.
struct Round {
  SequencesView sequences;
  int first_token = 0;
  int tokens = 0;  // at most 65,535
  int first_key = 0;
  int end_key = 0;
  Rows<const int32_t> ranges;
  Entries entries;          // only those that were held have rows: the keys' follow from the range
  int32_t* held = nullptr;  // [tokens]
};

void launch_clear(const TopKView& topk, int tokens, Stream stream);
void launch_list_held(const Round& round, const TopKView& topk, Stream stream);

// A block passes the best k of a span of entries on to the next level. Once a token's entries are a single
// span, their best go to the TopK, and later levels pass over it.
struct SelectArgs {
  Round round;
  TopKView topk;
  int first_row = 0;  // Source::first_row
  int span = 0;       // more than k
  int level = 0;
  int max_entries = 0;  // the most entries that a token can have in `from`
  Entries from;
  Entries to;
};
void launch_select(const SelectArgs& args, Stream stream);

struct IndexQueries {
  Rows<const float> queries;
  Rows<const float> weights;
  int heads = 0;
  int width = 0;
};

struct PageRows {
  int count = 0;
  int shift = -1;  // log2 of the count, if that is a power of two
};

struct IndexKeys {
  AnyChannels key;
  AnyChannels rope;
  PageRows page_rows;
};

// This kernel takes any shape and format.
void launch_score_in_float32(const Round& round, const IndexQueries& queries, const IndexKeys& keys,
                             Stream stream);

constexpr int kIndexHeads = 64;  // the max on tensor cores
constexpr int kIndexWidth = 128;
constexpr int kScaleBlock = 32;  // channels that share a scale, at least

// A token's query as float16, in the order in which a warp loads it, padded with zeros.
struct RoundedQuery {
  Words<4> fragments[kIndexHeads / 8][kIndexWidth / 32][kLanes];
  float factors[kIndexHeads];  // half of each weight, over its head's scale
};

inline bool suits_tensor_cores(int heads, const IndexKeys& keys) {
  const AnyChannels& key = keys.key;
  const bool coded = key.code == Number::e4m3 || key.code == Number::e2m1;
  const bool plain = (key.code == Number::f16 || key.code == Number::bf16) && key.groups == 0;
  return heads <= kIndexHeads && key.width <= kIndexWidth && key.width % kChunk == 0 &&
         keys.rope.width == 0 && key.code_alignment >= 4 &&
         (plain || (coded && (key.groups <= 1 || key.group % kScaleBlock == 0)));
}

// The order of the channels follows from the keys' format.
void launch_round_queries(const IndexQueries& queries, int tokens, Number code, RoundedQuery* out,
                          Stream stream);
void launch_score_on_tensor_cores(const Round& round, const RoundedQuery* queries, int heads,
                                  const IndexKeys& keys, Stream stream);

}  // namespace farspan::cuda
