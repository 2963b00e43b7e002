#pragma once

#include <sys/socket.h>

#include <chrono>
#include <cstddef>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>

namespace farspan {

// The process at the other end has gone.
struct HungUp : std::runtime_error {
  HungUp() : std::runtime_error("the other process has ended") {}
};

// A Unix socket between two processes of one user. Its name is abstract, so it leaves no file behind.
class Socket {
 public:
  static Socket listen();
  static Socket connect(const std::string& name);
  Socket(Socket&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  Socket& operator=(Socket&&) = delete;
  ~Socket();

  // The next two are for a listening socket.
  std::string name() const;
  std::optional<Socket> accept(std::chrono::milliseconds timeout) const;

  // These two throw HungUp.
  void send(const void* data, size_t bytes) const;
  void receive(void* data, size_t bytes) const;
  // Waits until `receive` would not block. Returns false if the timeout passes first.
  bool wait(std::chrono::milliseconds timeout) const;
  // Waits without a timeout. Returns false if the peer ends while its forks keep the socket open.
  bool wait_while_peer_lives() const;
  // Ends the connection, also for forked copies of the socket and for threads that wait on it.
  void hang_up() const;

 private:
  explicit Socket(int descriptor);
  ucred peer() const;
  bool has_own_user() const;

  int descriptor_;
};

}  // namespace farspan
