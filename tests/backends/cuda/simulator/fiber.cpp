#include "backends/cuda/simulator/fiber.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <cstdlib>
#include <new>

// Null without ASan.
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

Fiber* resumed = nullptr;

void before_switch(void** fake_stack, const void* to, size_t bytes) {
  if (__sanitizer_start_switch_fiber) __sanitizer_start_switch_fiber(fake_stack, to, bytes);
}

void after_switch(void* fake_stack, const void** from, size_t* bytes) {
  if (__sanitizer_finish_switch_fiber) __sanitizer_finish_switch_fiber(fake_stack, from, bytes);
}

}  // namespace

Fiber::Fiber() {
  void* memory = mmap(nullptr, kGuardBytes + kStackBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  stack_ = static_cast<char*>(memory) + kGuardBytes;
  if (mprotect(stack_, kStackBytes, PROT_READ | PROT_WRITE) != 0) throw std::bad_alloc();
}

Fiber::~Fiber() {
  ASAN_UNPOISON_MEMORY_REGION(stack_, kStackBytes);
  munmap(stack_ - kGuardBytes, kGuardBytes + kStackBytes);
}

void Fiber::reset(void (*body)()) {
  body_ = body;
  ASAN_UNPOISON_MEMORY_REGION(stack_, kStackBytes);
#ifdef __x86_64__
  // Six registers to pop, the address to return to, and a null return address for `start` itself.
  void** frame = reinterpret_cast<void**>(stack_ + kStackBytes) - 8;
  for (int i = 0; i < 8; ++i) frame[i] = i == 6 ? reinterpret_cast<void*>(&start) : nullptr;
  own_ = frame;
#else
  getcontext(&own_);
  own_.uc_stack = {.ss_sp = stack_, .ss_flags = 0, .ss_size = kStackBytes};
  makecontext(&own_, &start, 0);
#endif
}

void Fiber::start() {
  after_switch(nullptr, &resumed->caller_stack_, &resumed->caller_stack_bytes_);
  resumed->body_();
  std::abort();
}

void Fiber::resume() {
  resumed = this;
  void* fake_stack = nullptr;
  before_switch(&fake_stack, stack_, kStackBytes);
  farspan_switch_stack(&caller_, &own_);
  after_switch(fake_stack, nullptr, nullptr);
}

void Fiber::yield() {
  void* fake_stack = nullptr;
  before_switch(&fake_stack, caller_stack_, caller_stack_bytes_);
  farspan_switch_stack(&own_, &caller_);
  after_switch(fake_stack, &caller_stack_, &caller_stack_bytes_);
}

void Fiber::leave() {
  before_switch(nullptr, caller_stack_, caller_stack_bytes_);
  farspan_switch_stack(&own_, &caller_);
  std::abort();
}

}  // namespace farspan::cuda::simulator
