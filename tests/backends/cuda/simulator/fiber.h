#pragma once

#include <ucontext.h>

#include <cstddef>

namespace farspan::cuda::simulator {

// A stack of its own, on which a function runs until it yields. ASan is told of each switch.
class Fiber {
 public:
  Fiber();
  ~Fiber();
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;

  // Forgets what was running, without unwinding it. `body` starts when it next runs, and must not return.
  void reset(void (*body)());
  void resume();
  // These two are called on the fiber. They go on with `next`, or if that is null, with whoever called
  // `resume`. After `leave_for`, the fiber must be reset before it runs again.
  void yield_to(Fiber* next);
  [[noreturn]] void leave_for(Fiber* next);

 private:
#ifdef __x86_64__
  using Context = void*;  // swapcontext makes a system call, and a test switches millions of times
#else
  using Context = ucontext_t;
#endif
  static void start();
  void switch_to(Fiber* next, void** fake_stack);

  // One fiber runs at a time.
  static inline Context caller_{};
  char* stack_;
  char* top_;
  void (*body_)() = nullptr;
  Context own_{};
};

}  // namespace farspan::cuda::simulator
