// Ends the program if one test hangs. Linking this file is all that it takes.

#include <gtest/gtest.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace farspan::test {
namespace {

// This is far above what any test takes, also under a sanitizer or an emulator.
constexpr unsigned kMaxSecondsPerTest = 600;

class TimeLimit final : public testing::EmptyTestEventListener {
  void OnTestStart(const testing::TestInfo& test) override {
    std::snprintf(message_.data(), message_.size(), "%s.%s did not end within %u s\n", test.test_suite_name(),
                  test.name(), kMaxSecondsPerTest);
    std::signal(SIGALRM, give_up);
    alarm(kMaxSecondsPerTest);
  }
  void OnTestEnd(const testing::TestInfo& /*test*/) override { alarm(0); }

  static void give_up(int /*signal*/) {
    [[maybe_unused]] const ssize_t written =
        write(STDERR_FILENO, message_.data(), std::strlen(message_.data()));
    std::abort();
  }

  // A signal handler cannot format, so the message is ready beforehand.
  static inline std::array<char, 512> message_{};
};

[[maybe_unused]] const bool kInstalled = [] {
  testing::UnitTest::GetInstance()->listeners().Append(new TimeLimit);
  return true;
}();

}  // namespace
}  // namespace farspan::test
