#pragma once

#include <vector>

#include "backends/cpu/attention/key_tiles.h"

namespace farspan::cpu {

// Query rows (tokens by heads) that share a KV head, against a span of whole segments, or one tile.
struct AttentionTask {
  KeySpan span;  // its token is the task's first
  int64_t tokens = 0;
  int64_t first_head = 0;
  int64_t heads = 0;
  int64_t streamed_heads = 0;  // KV heads from span.head on, if they are read without packing
  // Set for one segment or tile of rows whose keys are split among tasks: where its result waits to be
  // folded.
  SoftmaxRows parked{};

  int64_t rows() const { return tokens * heads; }
  int64_t cost() const { return rows() * (span.keys.end - span.keys.begin); }
};

// Backend::attend.
class Attention {
 public:
  explicit Attention(Context& context) : context_(context) {}

  void attend(const Tensor& queries, const Source& source, float scale, const Partial& partial);

 private:
  Context& context_;
  // These are members so that their memory is reused.
  std::vector<AttentionTask> whole_tasks_;
  std::vector<AttentionTask> wave_;
};

}  // namespace farspan::cpu
