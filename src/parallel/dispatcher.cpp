#include "parallel/dispatcher.h"

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <list>

#include "core/error.h"
#include "core/finally.h"

namespace farspan {
namespace {

constexpr std::chrono::milliseconds kAcceptInterval{50};
constexpr std::chrono::minutes kStartTimeout{5};  // Slurm may queue the ranks.
constexpr std::chrono::seconds kStopTimeout{20};  // The ranks may have pages to write.
constexpr std::chrono::seconds kKillTimeout{2};

struct ServedChannel {
  Channel* channel = nullptr;
  const Channel::Handler* on_call = nullptr;
};
thread_local ServedChannel served_channel;  // the channel that this thread of rank 0 serves

}  // namespace

Dispatcher::Dispatcher(std::span<const std::string> launcher, int64_t ranks, FunctionRef<void()> on_silence)
    : listener_(Socket::listen()), launcher_(launcher, ranks, listener_.name()) {
  try {
    lifeline_.emplace(next_connection(on_silence));
  } catch (const HungUp&) {
    throw give_up("the ranks did not start");
  }
}

Dispatcher::~Dispatcher() {
  if (lifeline_) lifeline_->hang_up();
  launcher_.stop(kStopTimeout);
}

Socket Dispatcher::next_connection(FunctionRef<void()> on_silence) {
  const auto deadline = std::chrono::steady_clock::now() + kStartTimeout;
  while (launcher_.is_running() && std::chrono::steady_clock::now() < deadline) {
    if (std::optional<Socket> socket = listener_.accept(kAcceptInterval)) return std::move(*socket);
    on_silence();
  }
  throw HungUp();
}

std::unique_ptr<Channel> Dispatcher::idle_channel() {
  if (const std::scoped_lock lock(channels_mutex_); !idle_.empty()) {
    std::unique_ptr<Channel> channel = std::move(idle_.back());
    idle_.pop_back();
    return channel;
  }
  const std::scoped_lock lock(launcher_mutex_);
  if (!lifeline_) throw HungUp();
  lifeline_->send("+", 1);
  return std::make_unique<Channel>(next_connection([] {}));
}

Message Dispatcher::call(const Message& request, Channel::Handler on_call, FunctionRef<void()> on_silence) {
  if (!owner_.is_current())
    throw RanksGone("the ranks belong to the process that started them, not to its forks");
  const std::thread::id thread = std::this_thread::get_id();
  const auto wait_or_end = [&] {
    try {
      on_silence();
    } catch (...) {
      give_up("the ranks were ended, because they did not answer an interrupt");
      throw;
    }
  };
  try {
    std::unique_lock lock(channels_mutex_);
    Channel* const outer = in_use_.contains(thread) ? in_use_[thread] : nullptr;
    lock.unlock();
    if (outer != nullptr) return outer->call(request, on_call, wait_or_end);

    std::unique_ptr<Channel> channel = idle_channel();
    const Finally put_back([&] {
      const std::scoped_lock relock(channels_mutex_);
      in_use_.erase(thread);
      idle_.push_back(std::move(channel));
    });
    lock.lock();
    in_use_[thread] = channel.get();
    lock.unlock();
    return channel->call(request, on_call, wait_or_end);
  } catch (const HungUp&) {
    throw give_up("a rank has died, perhaps for lack of memory, so this engine can do no more");
  }
}

RanksGone Dispatcher::give_up(const char* what) {
  const std::scoped_lock lock(launcher_mutex_);
  if (why_gone_.empty()) {
    if (lifeline_) lifeline_->hang_up();
    lifeline_.reset();
    launcher_.stop(kKillTimeout);
    const std::string output = launcher_.last_output();
    why_gone_ = text("{}{}{}", what, output.empty() ? "" : ". The launcher said:", output);
  }
  return RanksGone{why_gone_};
}

void serve_caller(const std::string& socket, Channel::Handler on_call) {
  std::atomic<int> running = 0;
  const auto counted = [&](MessageReader& call) {
    ++running;
    const Finally done([&] { --running; });
    return on_call(call);
  };
  const auto serve = [&](Channel& channel) {
    served_channel = {&channel, &on_call};
    try {
      channel.serve(counted);
    } catch (const std::exception&) {
      channel.hang_up();
    }
  };
  std::list<Channel> channels;
  std::vector<std::jthread> threads;
  const Finally release([&] {
    if (running > 0) std::_Exit(1);  // The caller that wanted the result has gone.
    for (const Channel& channel : channels) channel.hang_up();
  });
  const Socket lifeline = Socket::connect(socket);
  try {
    for (char more = 0; lifeline.wait_while_peer_lives();) {
      lifeline.receive(&more, 1);
      threads.emplace_back(serve, std::ref(channels.emplace_back(Socket::connect(socket))));
    }
  } catch (const HungUp&) {  // NOLINT(bugprone-empty-catch): the usual end
  }
}

Message call_back(const Message& request) {
  return served_channel.channel->call(request, *served_channel.on_call, [] {});
}

}  // namespace farspan
