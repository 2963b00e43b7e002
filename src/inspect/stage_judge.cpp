#include "inspect/stage_judge.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace farspan {
namespace {

constexpr int64_t kTrialRows = 128;

// Adds the causes that any stage may have.
void add_faults_of_dumping(LayerMaths& maths, const Tensor& right, std::vector<Cause>& causes) {
  const auto part = [right](Rows rows) { return rows.of(right).shape; };
  causes.push_back({"it is all zeros: the op did not run, or was not waited for",
                    [&maths, part](Rows rows) { return maths.ops().zeros(part(rows)); }});
  const auto heads_first = [&maths, part, right](Rows rows) {
    return maths.make(part(rows), [&](int64_t row, int64_t head, int64_t channel) {
      const int64_t index = (rows.begin + row) * right.shape[1] + head;
      return *right.at<float>(index % right.shape[0], index / right.shape[0], channel);
    });
  };
  causes.push_back({"the dump is laid out as [heads, S, Dh], not [S, heads, Dh]", heads_first, true});
}

}  // namespace

Finding judge(LayerMaths& maths, const std::string& tap, const Tensor& dumped, const StageRule& rule) {
  const auto scope = maths.ops().scope();
  const Tensor right = rule.compute({0, dumped.shape[0]});
  Difference difference = measure({right}, {dumped});
  const std::optional<Coord> first = difference.first_beyond(rule.allowance);
  Finding finding(tap, std::move(difference), rule.allowance, first);
  if (!first) return finding;

  const Rows rows{first->row, std::min(first->row + kTrialRows, dumped.shape[0])};
  std::vector<Cause> causes = rule.causes(rows);
  add_faults_of_dumping(maths, right, causes);
  // A wrong op may round more coarsely than the right one, so it is enough to explain most of the error.
  const double unexplained = std::min(measure({rows.of(right)}, {rows.of(dumped)}).typical, 2.0);
  double to_beat = std::clamp(rule.allowance.typical, unexplained / 8, unexplained / 2);
  const Cause* best = nullptr;
  for (const Cause& cause : causes) {
    const auto trial_scope = maths.ops().scope();
    const double left = measure({cause.compute(rows)}, {rows.of(dumped)}).typical;
    if (left >= to_beat) continue;
    best = &cause;
    to_beat = left / 2;  // the earlier is the likelier
  }
  if (best == nullptr) return finding;
  finding.cause = best->text;
  if (best->only_in_dump) std::memcpy(dumped.data, right.data, dumped.bytes());
  return finding;
}

}  // namespace farspan
