#pragma once

// The work of one stream, and the order in which that of several runs.

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <random>
#include <span>
#include <variant>

namespace farspan::cuda::simulator {

struct Timeline;

// Reached when that many of a timeline's steps are done.
struct Mark {
  std::shared_ptr<Timeline> timeline;
  int64_t steps = 0;

  bool reached() const;
};

struct Timeline {
  std::deque<std::variant<std::function<void()>, Mark>> pending;  // work to run, or a mark to wait for
  int64_t done = 0;

  int64_t length() const { return done + std::ssize(pending); }
  void drop_pending();
};

// Runs the steps that the marks depend on and no others, in an order that only their waits constrain.
void run_until(std::span<const Mark> marks, std::minstd_rand& order);

}  // namespace farspan::cuda::simulator
