#include "platform/socket.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <system_error>

#include "core/error.h"

namespace farspan {
namespace {

constexpr socklen_t kBeforeName = offsetof(sockaddr_un, sun_path) + 1;

int checked(int result, const char* action) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), action);
  return result;
}

int open_socket() { return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0); }

}  // namespace

Socket::Socket(int descriptor) : descriptor_(checked(descriptor, "cannot open a socket")) {}

Socket::~Socket() {
  if (descriptor_ >= 0) close(descriptor_);
}

Socket Socket::listen() {
  Socket listener(open_socket());
  const sockaddr_un unnamed{.sun_family = AF_UNIX, .sun_path = {}};  // the kernel picks a name
  checked(bind(listener.descriptor_, reinterpret_cast<const sockaddr*>(&unnamed), sizeof(sa_family_t)),
          "cannot bind a socket");
  checked(::listen(listener.descriptor_, SOMAXCONN), "cannot listen on a socket");
  return listener;
}

Socket Socket::connect(const std::string& name) {
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  const size_t length = name.copy(address.sun_path + 1, sizeof(address.sun_path) - 1);
  Socket own(open_socket());
  checked(::connect(own.descriptor_, reinterpret_cast<const sockaddr*>(&address), kBeforeName + length),
          "rank 0 must run on the caller's host, and cannot reach the caller");
  require(own.has_own_user(), "the caller is another user's process");
  return own;
}

std::string Socket::name() const {
  sockaddr_un address{};
  socklen_t length = sizeof(address);
  checked(getsockname(descriptor_, reinterpret_cast<sockaddr*>(&address), &length), "cannot name a socket");
  return {address.sun_path + 1, length - kBeforeName};
}

std::optional<Socket> Socket::accept(std::chrono::milliseconds timeout) const {
  if (!wait(timeout)) return std::nullopt;
  Socket peer(accept4(descriptor_, nullptr, nullptr, SOCK_CLOEXEC));
  if (!peer.has_own_user()) return std::nullopt;
  return peer;
}

ucred Socket::peer() const {
  ucred peer{};
  socklen_t length = sizeof(peer);
  checked(getsockopt(descriptor_, SOL_SOCKET, SO_PEERCRED, &peer, &length),
          "cannot identify the other process");
  return peer;
}

bool Socket::has_own_user() const { return peer().uid == geteuid(); }

bool Socket::wait(std::chrono::milliseconds timeout) const {
  pollfd waiting{descriptor_, POLLIN, 0};
  return poll(&waiting, 1, static_cast<int>(timeout.count())) > 0;
}

bool Socket::wait_while_peer_lives() const {
  const auto process = static_cast<int>(syscall(SYS_pidfd_open, peer().pid, 0));  // poll passes over -1
  std::array<pollfd, 2> waiting{{{descriptor_, POLLIN, 0}, {process, POLLIN, 0}}};
  while (poll(waiting.data(), waiting.size(), -1) < 0 && errno == EINTR) {
  }
  if (process >= 0) close(process);
  return waiting[1].revents == 0;
}

void Socket::send(const void* data, size_t bytes) const {
  for (size_t done = 0; done < bytes;) {
    const ssize_t sent =
        ::send(descriptor_, static_cast<const std::byte*>(data) + done, bytes - done, MSG_NOSIGNAL);
    if (sent < 0 && errno == EINTR) continue;
    if (sent < 0) throw HungUp();
    done += sent;
  }
}

void Socket::receive(void* data, size_t bytes) const {
  for (size_t done = 0; done < bytes;) {
    const ssize_t received = recv(descriptor_, static_cast<std::byte*>(data) + done, bytes - done, 0);
    if (received < 0 && errno == EINTR) continue;
    if (received <= 0) throw HungUp();
    done += received;
  }
}

void Socket::hang_up() const { shutdown(descriptor_, SHUT_RDWR); }

}  // namespace farspan
