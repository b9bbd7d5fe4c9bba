/* Preloaded into mpirun, which listens on every address whatever interfaces it is told to use. All our ranks
 * are on one host, so a wildcard address becomes loopback. */
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name) */
__attribute__((visibility("default"))) int bind(int socket, const struct sockaddr* address, socklen_t size) {
  struct sockaddr_in v4;
  struct sockaddr_in6 v6;
  const void* chosen = address;
  if (size >= sizeof(v4) && address->sa_family == AF_INET) {
    v4 = *(const struct sockaddr_in*)address;
    if (v4.sin_addr.s_addr == htonl(INADDR_ANY)) v4.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    chosen = &v4;
    size = sizeof(v4);
  } else if (size >= sizeof(v6) && address->sa_family == AF_INET6) {
    v6 = *(const struct sockaddr_in6*)address;
    if (IN6_IS_ADDR_UNSPECIFIED(&v6.sin6_addr)) v6.sin6_addr = in6addr_loopback;
    chosen = &v6;
    size = sizeof(v6);
  }
  return (int)syscall(SYS_bind, socket, chosen, size);
}
