#pragma once

#include "backends/cpu/runtime/context.h"
#include "ops/attention.h"

namespace farspan::cpu {

// Returns rows [T, heads, width] divided by their track's balance, in the context's scratch if that changes
// them.
Tensor balanced(Context& context, const Tensor& rows, const Tensor& balance);

// See PageRules.
int64_t packed_page_bytes(const TrackSpec& spec, CacheFormat format, int64_t page_rows);

// Work on one token and KV head, which comes before that row is written and on the same thread.
struct RowPreparer {
  FunctionRef<void(int64_t token, int64_t head)> run;
  int64_t values = 0;  // about how many it touches
};

// The back end's ops of the same names.
void write_packed_rows(Context& context, const PackedPages& pages, const Sequences& sequences,
                       const Tensor& rows, const Tensor& keys, const Tensor& values,
                       const RowPreparer& prepare = {[](int64_t, int64_t) {}});
void read_rows(Context& context, const RowPages& pages, const Sequences& sequences, const Tensor& rows,
               const Tensor& keys);

}  // namespace farspan::cpu
