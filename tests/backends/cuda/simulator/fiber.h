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

  // Forgets what was running, without unwinding it. `body` starts at the next resume, and must not return.
  void reset(void (*body)());
  void resume();
  // These two are called on the fiber. After `leave`, it must be reset before it is resumed.
  void yield();
  [[noreturn]] void leave();

 private:
#ifdef __x86_64__
  using Context = void*;  // swapcontext makes a system call, and a test switches millions of times
#else
  using Context = ucontext_t;
#endif
  static void start();

  char* stack_;
  void (*body_)() = nullptr;
  Context own_{};
  Context caller_{};
  const void* caller_stack_ = nullptr;
  size_t caller_stack_bytes_ = 0;
};

}  // namespace farspan::cuda::simulator
