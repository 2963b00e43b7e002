#include "backends/cuda/simulator/fiber.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <cstdlib>
#include <new>
#include <utility>

// Null without ASan.
#pragma weak __asan_unpoison_memory_region
#pragma weak __sanitizer_start_switch_fiber
#pragma weak __sanitizer_finish_switch_fiber

#ifdef __x86_64__
extern "C" void farspan_switch_stack(void** from, void* const* to);
asm(R"(
  .pushsection .text
  .type farspan_switch_stack, @function
farspan_switch_stack:
  .irp saved, rbp, rbx, r12, r13, r14, r15
  push %\saved
  .endr
  mov %rsp, (%rdi)
  mov (%rsi), %rsp
  .irp saved, r15, r14, r13, r12, rbx, rbp
  pop %\saved
  .endr
  ret
  .popsection
)");
#else
#define farspan_switch_stack swapcontext
#endif

namespace farspan::cuda::simulator {
namespace {

constexpr size_t kStackBytes = 64 << 10;
constexpr size_t kGuardBytes = 64 << 10;

Fiber* running = nullptr;
// ASan says what the caller's stack is after the first switch away from it.
const void* caller_stack = nullptr;
size_t caller_stack_bytes = 0;
bool comes_from_caller = false;

void before_switch(void** fake_stack, const void* to, size_t bytes) {
  if (__sanitizer_start_switch_fiber) __sanitizer_start_switch_fiber(fake_stack, to, bytes);
}

void after_switch(void* fake_stack) {
  if (!__sanitizer_finish_switch_fiber) return;
  if (std::exchange(comes_from_caller, false)) {
    __sanitizer_finish_switch_fiber(fake_stack, &caller_stack, &caller_stack_bytes);
  } else {
    __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
  }
}

void unpoison(const char* begin, const char* end) {
  if (__asan_unpoison_memory_region) __asan_unpoison_memory_region(begin, end - begin);
}

}  // namespace

Fiber::Fiber() {
  void* memory = mmap(nullptr, kGuardBytes + kStackBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  stack_ = static_cast<char*>(memory) + kGuardBytes;
  if (mprotect(stack_, kStackBytes, PROT_READ | PROT_WRITE) != 0) throw std::bad_alloc();
  // Stacks that all began at the same place in a page would push each other out of the processor's cache.
  static size_t made = 0;
  top_ = stack_ + kStackBytes - made++ * 5 % 64 * 64;
}

Fiber::~Fiber() {
  unpoison(stack_, top_);
  munmap(stack_ - kGuardBytes, kGuardBytes + kStackBytes);
}

void Fiber::reset(void (*body)()) {
  body_ = body;
#ifdef __x86_64__
  // Only the frames that never returned still have their red zones.
  if (own_) unpoison(static_cast<char*>(own_), top_);
  // Six registers to pop, the address to return to, and a null return address for `start` itself.
  void** frame = reinterpret_cast<void**>(top_) - 8;
  for (int i = 0; i < 8; ++i) frame[i] = i == 6 ? reinterpret_cast<void*>(&start) : nullptr;
  own_ = frame;
#else
  unpoison(stack_, top_);
  getcontext(&own_);
  own_.uc_stack = {.ss_sp = stack_, .ss_flags = 0, .ss_size = static_cast<size_t>(top_ - stack_)};
  makecontext(&own_, &start, 0);
#endif
}

void Fiber::start() {
  after_switch(nullptr);
  running->body_();
  std::abort();
}

void Fiber::resume() {
  running = this;
  comes_from_caller = true;
  void* fake_stack = nullptr;
  before_switch(&fake_stack, stack_, kStackBytes);
  farspan_switch_stack(&caller_, &own_);
  after_switch(fake_stack);
}

void Fiber::switch_to(Fiber* next, void** fake_stack) {
  running = next;
  before_switch(fake_stack, next ? next->stack_ : caller_stack, next ? kStackBytes : caller_stack_bytes);
  farspan_switch_stack(&own_, next ? &next->own_ : &caller_);
}

void Fiber::yield_to(Fiber* next) {
  if (next == this) return;
  void* fake_stack = nullptr;
  switch_to(next, &fake_stack);
  after_switch(fake_stack);
}

void Fiber::leave_for(Fiber* next) {
  switch_to(next, nullptr);
  std::abort();
}

}  // namespace farspan::cuda::simulator
