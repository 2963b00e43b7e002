#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "farspan/tensor.h"
#include "platform/thread_pool.h"

namespace farspan {

// Returns the rows of a dense f32 [n, ...] that hold a NaN or an infinity, ascending.
std::vector<int32_t> non_finite_rows(const Tensor& value, ThreadPool& pool = ThreadPool::alone());

// The tokens of one step that met a NaN or an infinity, each with the first cause that was noted. Tokens are
// known by their index in the batch, and `tokens` gives that for each row of a value.
class NonFiniteRows {
 public:
  // `mark` is the token's entry of Pass::non_finite.
  void note_layers(int64_t token, int32_t mark);
  void note_logits(int64_t token);
  // The hooks are not to blame for the rows that were faulty before them. Minus infinity may stand in some
  // of a row's logits, where it bans a token.
  void note_patch(const std::string& tap, const Tensor& value, std::span<const int32_t> tokens,
                  std::span<const int32_t> faulty_before);

  bool has(int64_t token) const { return causes_.contains(token); }
  // Describes the first fault among the tokens [begin, end), of which the first is at `position`. Returns ""
  // if there is none.
  std::string describe_first(int64_t begin, int64_t end, int64_t position) const;

 private:
  struct Cause {
    std::string source;
    bool is_the_model = true;
  };

  std::map<int64_t, Cause> causes_;
  bool patched_ = false;  // Once a hook has patched a value, even a finite patch may be to blame.
};

}  // namespace farspan
