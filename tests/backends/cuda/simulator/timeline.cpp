#include "backends/cuda/simulator/timeline.h"

#include <algorithm>
#include <vector>

namespace farspan::cuda::simulator {
namespace {

// The furthest mark of each timeline that those depend on.
std::vector<Mark> goals_of(std::span<const Mark> marks) {
  std::vector<Mark> goals;
  for (std::vector<Mark> open(marks.begin(), marks.end()); !open.empty();) {
    const Mark mark = std::move(open.back());
    open.pop_back();
    if (mark.reached()) continue;
    auto goal = std::ranges::find(goals, mark.timeline, &Mark::timeline);
    if (goal == goals.end()) goal = goals.insert(goal, {mark.timeline, mark.timeline->done});
    for (; goal->steps < mark.steps; ++goal->steps) {
      const auto& step = mark.timeline->pending[goal->steps - mark.timeline->done];
      if (const Mark* awaited = std::get_if<Mark>(&step)) open.push_back(*awaited);
    }
  }
  return goals;
}

bool can_advance(const Mark& goal) {
  if (goal.reached()) return false;
  const Mark* awaited = std::get_if<Mark>(&goal.timeline->pending.front());
  return awaited == nullptr || awaited->reached();
}

}  // namespace

bool Mark::reached() const { return timeline == nullptr || timeline->done >= steps; }

void Timeline::drop_pending() {
  done = length();
  pending.clear();
}

// The first stream that can advance does. Their priorities seldom change, so streams drift as far apart as
// they may.
void run_until(std::span<const Mark> marks, std::minstd_rand& order) {
  std::vector<Mark> goals = goals_of(marks);
  const uint32_t patience = 1U << order() % 8;
  for (bool first = true;; first = false) {
    if (first || order() % patience == 0) std::ranges::shuffle(goals, order);
    const auto goal = std::ranges::find_if(goals, can_advance);
    if (goal == goals.end()) return;
    const auto step = std::move(goal->timeline->pending.front());
    goal->timeline->pending.pop_front();
    ++goal->timeline->done;
    if (const auto* work = std::get_if<std::function<void()>>(&step)) (*work)();
  }
}

}  // namespace farspan::cuda::simulator
