#pragma once

// The two ends of the calls from a program to rank 0.

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "parallel/channel.h"
#include "parallel/launcher.h"
#include "platform/process.h"

namespace farspan {

struct RanksGone : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Starts the ranks, and ends them. Any number of threads may call at once: each has a channel, and a thread
// on rank 0, to itself.
class Dispatcher {
 public:
  // `on_silence` is called while it waits, and may throw.
  Dispatcher(std::span<const std::string> launcher, int64_t ranks, FunctionRef<void()> on_silence);
  ~Dispatcher();
  Dispatcher(const Dispatcher&) = delete;
  Dispatcher& operator=(const Dispatcher&) = delete;

  // This works as Channel::call does, also from within `on_call`. Throws RanksGone once a rank has died. If
  // `on_silence` throws, the ranks are ended.
  Message call(const Message& request, Channel::Handler on_call, FunctionRef<void()> on_silence);

 private:
  Socket next_connection(FunctionRef<void()> on_silence);
  std::unique_ptr<Channel> idle_channel();
  RanksGone give_up(const char* what);

  OwnerProcess owner_;
  Socket listener_;
  std::mutex launcher_mutex_;  // This guards the next three members.
  Launcher launcher_;
  std::optional<Socket> lifeline_;
  std::string why_gone_;

  std::mutex channels_mutex_;
  std::vector<std::unique_ptr<Channel>> idle_;
  std::map<std::thread::id, Channel*> in_use_;
};

// Answers calls on rank 0. Returns when the caller hangs up; if a call is still running then, the process
// ends.
void serve_caller(const std::string& socket, Channel::Handler on_call);
// From within `on_call`, calls back the thread that made that call.
Message call_back(const Message& request);

}  // namespace farspan
