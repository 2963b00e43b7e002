#pragma once

#include <cstdint>
#include <exception>
#include <utility>

#include "core/function_ref.h"
#include "parallel/wire.h"
#include "platform/socket.h"

namespace farspan {

// Function calls between one thread here and one in another process. Either side may call back while it
// answers, to any depth, as if the two shared a stack. Exceptions cross too. All calls may throw HungUp.
class Channel {
 public:
  using Handler = FunctionRef<Message(MessageReader&)>;

  explicit Channel(Socket socket) : socket_(std::move(socket)) {}

  // `on_call` answers the calls that come meanwhile. If it throws, and this call then fails, the exception
  // comes out as it was thrown. `on_silence` is called each second in which nothing comes. If it throws, the
  // channel cannot be used again.
  Message call(const Message& request, Handler on_call, FunctionRef<void()> on_silence);
  [[noreturn]] void serve(Handler on_call);
  void hang_up() const { socket_.hang_up(); }

 private:
  enum class Kind : uint64_t { call, reply, failure };

  void send(Kind kind, const Message& message);
  std::pair<Kind, Message> receive();
  // Returns what `on_call` threw.
  std::exception_ptr answer(const Message& request, Handler on_call);

  Socket socket_;
};

}  // namespace farspan
