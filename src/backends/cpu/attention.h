#pragma once

#include <vector>

#include "backends/cpu/machine.h"
#include "ops/attention.h"

namespace farspan::cpu {

// The query rows (tokens by the heads of one KV head) of one sequence against a run of whole segments.
struct AttentionTask {
  int64_t sequence = 0;
  int64_t kv_head = 0;
  int64_t first_token = 0;
  int64_t tokens = 0;
  KeyRange keys;
  // Set for one segment of rows whose keys are split among tasks: where its result waits to be folded.
  SoftmaxRows parked;
};

// Backend's ops of the same names.
class Attention {
 public:
  explicit Attention(Machine& machine) : machine_(machine) {}

  int64_t page_bytes(const TrackSpec& spec, int64_t page_rows) const;
  void write_rows(const TrackPages& pages, const Sequences& sequences, const Tensor& rows, const Tensor& keys,
                  const Tensor& values);
  void attend(const Tensor& queries, const Source& source, float scale, const Partial& partial);
  void finish(const Partial& partial);

 private:
  Machine& machine_;
  // Kept for their capacity.
  std::vector<AttentionTask> whole_tasks_;
  std::vector<AttentionTask> wave_;
};

}  // namespace farspan::cpu
