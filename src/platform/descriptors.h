#pragma once

#include "core/function_ref.h"

namespace farspan {

// While any of these lives, the process keeps a few file descriptors aside. The engine can then open its
// files though a server's clients have taken all the others.
class DescriptorReserve {
 public:
  static constexpr int kSize = 8;

  DescriptorReserve();
  ~DescriptorReserve();
  DescriptorReserve(const DescriptorReserve&) = delete;
  DescriptorReserve& operator=(const DescriptorReserve&) = delete;

  // `call` opens a file, and this returns its result. If no descriptor is free, it frees one of the reserve,
  // or waits for one that another thread has borrowed.
  static int open(FunctionRef<int()> call);
  // Closes the file. Its descriptor refills the reserve if that is short.
  static void close(int descriptor);
};

}  // namespace farspan
