#include "parallel/channel.h"

#include <array>

#include "parallel/failure.h"

namespace farspan {

Message Channel::call(const Message& request, Handler on_call, FunctionRef<void()> on_silence) {
  send(Kind::call, request);
  std::exception_ptr thrown;
  while (true) {
    while (!socket_.wait(std::chrono::seconds(1))) on_silence();
    auto [kind, message] = receive();
    if (kind == Kind::reply) return std::move(message);
    if (kind == Kind::failure) thrown ? std::rethrow_exception(thrown) : decode<RankFailure>(message).raise();
    thrown = answer(message, on_call);
  }
}

void Channel::serve(Handler on_call) {
  while (true) answer(receive().second, on_call);
}

std::exception_ptr Channel::answer(const Message& request, Handler on_call) {
  Message reply;
  std::exception_ptr thrown;
  try {
    MessageReader reader(request);
    reply = on_call(reader);
  } catch (...) {
    thrown = std::current_exception();
    reply = encode(RankFailure::of(thrown));
  }
  send(thrown ? Kind::failure : Kind::reply, reply);
  return thrown;
}

void Channel::send(Kind kind, const Message& message) {
  const std::array<uint64_t, 2> header{static_cast<uint64_t>(kind), message.size()};
  socket_.send(header.data(), sizeof(header));
  socket_.send(message.data(), message.size());
}

std::pair<Channel::Kind, Message> Channel::receive() {
  std::array<uint64_t, 2> header{};
  socket_.receive(header.data(), sizeof(header));
  Message message;
  try {
    message.resize(header[1]);
  } catch (const std::bad_alloc&) {
    hang_up();  // The unread bytes would be taken for the next message.
    throw;
  }
  socket_.receive(message.data(), message.size());
  return {static_cast<Kind>(header[0]), std::move(message)};
}

}  // namespace farspan
