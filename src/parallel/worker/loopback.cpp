// A library that is preloaded into mpirun when all ranks are on one host. Open MPI 4 and 5 listen on every
// interface, and have no setting against that.

#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstring>

namespace {

int bind_to(int socket, const void* address, socklen_t length) {
  return static_cast<int>(syscall(SYS_bind, socket, address, length));
}

}  // namespace

// The wildcard address becomes loopback.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): the C library's names are reserved
extern "C" int bind(int socket, const sockaddr* address, socklen_t length) noexcept {
  if (sockaddr_in v4{}; length >= sizeof(v4) && address->sa_family == AF_INET) {
    std::memcpy(&v4, address, sizeof(v4));
    if (v4.sin_addr.s_addr == htonl(INADDR_ANY)) v4.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    return bind_to(socket, &v4, sizeof(v4));
  }
  if (sockaddr_in6 v6{}; length >= sizeof(v6) && address->sa_family == AF_INET6) {
    std::memcpy(&v6, address, sizeof(v6));
    if (IN6_IS_ADDR_UNSPECIFIED(&v6.sin6_addr)) v6.sin6_addr = in6addr_loopback;
    return bind_to(socket, &v6, sizeof(v6));
  }
  return bind_to(socket, address, length);
}
