/* The libc calls that could reach outside the run. Each first asks oomdoc's gate (gate.py), which decides. */
#include "guard.h"

#include <netdb.h>
#include <signal.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>

/* These three are in questions.py and seccomp.py too. */
enum { CONNECT = 1, SEND, SIGNAL, OPEN_CHANNEL, START_PROGRAM, NAME_ADDRESS };
#define APPROVED (0x00D0C0DEL << 32)
#define READING_THREAD "oomdoc-reading"

enum { GO_AHEAD = 0, DONE = 1 }; /* the gate's answers, apart from -errno */

/* A call that the seccomp filter lets through. The kernel ignores the upper half of the first argument. */
#define APPROVED_CALL(name, first, ...) KERNEL(name, APPROVED | (unsigned)(first), __VA_ARGS__)

static long ask_through(long gate, struct iovec *parts, int count) {
  struct sockaddr_un address = {AF_UNIX};
  strncpy(address.sun_path, guard_gate(), sizeof address.sun_path - 1);
  struct msghdr question = {.msg_iov = parts, .msg_iovlen = count};
  long result;
  int answer;
  while ((result = APPROVED_CALL(connect, gate, &address, sizeof address)) == -EINTR) continue;
  if (result < 0 || APPROVED_CALL(sendmsg, gate, &question, MSG_NOSIGNAL) < 0) return -EACCES;
  while ((result = KERNEL(read, gate, &answer, sizeof answer)) == -EINTR) continue;
  return result == sizeof answer ? answer : -EACCES;
}

/* Sends the gate two numbers, some bytes and a text. If oomdoc has gone, everything is refused.
 * It allocates nothing, because it may run after vfork or in a signal handler. */
static long ask(int kind, int first, int second, const void *bytes, size_t size, const char *text) {
  if (!guard_active() || !guard_gate()[0]) return GO_AHEAD;
  int head[] = {kind, KERNEL(getpid), KERNEL(gettid), first, second, size};
  struct iovec parts[] = {{head, sizeof head}, {(void *)bytes, size}, {(void *)text, strnlen(text, 4 * PATH_MAX)}};
  long gate = APPROVED_CALL(socket, AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
  if (gate < 0) return gate;
  long answer = ask_through(gate, parts, 3);
  KERNEL(close, gate);
  return answer;
}

/* Whether a FIFO, a disk or a serial port that is not the run's own may be opened for writing. */
int guard_ask_to_open(const char *path) { return ask(OPEN_CHANNEL, 0, 0, NULL, 0, path); }

/* Whether a program may start. `folders` is the PATH to look in, or "". */
int guard_ask_to_start(const char *program, const char *folders) {
  return ask(START_PROGRAM, 0, 0, program, strnlen(program, PATH_MAX), folders);
}

struct address {
  union {
    struct sockaddr_storage any;
    struct sockaddr_un local;
  };
  socklen_t size;
};

/* A socket's path holds 108 bytes. A longer one is reached through its folder's descriptor, which stays open. */
static int set_socket_path(struct address *address, char *path) {
  char *spot = address->local.sun_path;
  size_t room = sizeof address->local.sun_path;
  address->size = sizeof address->local;
  if ((size_t)snprintf(spot, room, "%s", path) < room) return 0;
  char *name = strrchr(path, '/');
  if (!name) return -ENAMETOOLONG;
  *name++ = 0;
  long folder = KERNEL(openat, AT_FDCWD, path, O_PATH | O_CLOEXEC);
  if (folder < 0) return folder;
  return (size_t)snprintf(spot, room, "/proc/%ld/fd/%ld/%s", KERNEL(getpid), folder, name) < room ? 0 : -ENAMETOOLONG;
}

/* Copies an address for the kernel. A socket that has a path goes through the overlay, like any other file. */
static int locate(const struct sockaddr *given, socklen_t size, bool is_new, struct address *address) {
  if (size > sizeof address->any) return -EINVAL;
  memset(address, 0, sizeof *address);
  memcpy(address, given, address->size = size);
  if (address->any.ss_family != AF_UNIX || !address->local.sun_path[0]) return 0;
  char buffer[PATH_MAX];
  const char *path = address->local.sun_path, *actual;
  actual = is_new ? guard_creating(AT_FDCWD, path, false, buffer) : guard_reading(AT_FDCWD, path, 0, buffer);
  if (!actual) return errno == EEXIST ? -EADDRINUSE : -errno;
  return !strcmp(actual, path) ? 0 : set_socket_path(address, buffer);
}

/* A DataLoader's worker connects to one of these for each tensor, and asking would double what a batch costs. */
static bool is_in_own_folder(const struct address *address) {
  struct place place;
  if (address->any.ss_family != AF_UNIX || !guard_active()) return false;
  return !guard_find(AT_FDCWD, address->local.sun_path, FOLLOW, &place) && place.passes;
}

static long ask_to_reach(int kind, int channel, const struct sockaddr *given, socklen_t size, struct address *address) {
  int type = 0;
  socklen_t type_size = sizeof type;
  long error = KERNEL(getsockopt, channel, SOL_SOCKET, SO_TYPE, &type, &type_size);
  if (error || (error = locate(given, size, false, address))) return error;
  return is_in_own_folder(address) ? GO_AHEAD : ask(kind, type == SOCK_DGRAM, 0, address, address->size, "");
}

int socket(int family, int type, int protocol) { return with_errno(APPROVED_CALL(socket, family, type, protocol)); }

int bind(int channel, __CONST_SOCKADDR_ARG given, socklen_t size) {
  if (!given.__sockaddr__) return with_errno(-EFAULT);
  struct address address;
  int error = locate(given.__sockaddr__, size, true, &address);
  return with_errno(error ?: KERNEL(bind, channel, &address, address.size));
}

int connect(int channel, __CONST_SOCKADDR_ARG given, socklen_t size) {
  if (!given.__sockaddr__) return with_errno(-EFAULT);
  struct address address;
  long error = ask_to_reach(CONNECT, channel, given.__sockaddr__, size, &address);
  return with_errno(error ?: APPROVED_CALL(connect, channel, &address, address.size));
}

ssize_t sendmsg(int channel, const struct msghdr *given, int flags) {
  bool has_address = given && given->msg_name && given->msg_namelen;
  if (!has_address) return with_errno(APPROVED_CALL(sendmsg, channel, given, flags));
  struct address address;
  long error = ask_to_reach(SEND, channel, given->msg_name, given->msg_namelen, &address);
  if (error) return with_errno(error);
  struct msghdr message = *given;
  message.msg_name = &address, message.msg_namelen = address.size;
  return with_errno(APPROVED_CALL(sendmsg, channel, &message, flags));
}

int sendmmsg(int channel, struct mmsghdr *messages, unsigned count, int flags) {
  for (unsigned i = 0; i < count; i++) {
    ssize_t sent = sendmsg(channel, &messages[i].msg_hdr, flags);
    if (sent < 0) return i ? (int)i : -1;
    messages[i].msg_len = sent;
  }
  return count;
}

ssize_t sendto(int channel, const void *data, size_t size, int flags, __CONST_SOCKADDR_ARG to, socklen_t to_size) {
  struct iovec part = {(void *)data, size};
  struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1};
  message.msg_name = (void *)to.__sockaddr__, message.msg_namelen = to_size;
  return sendmsg(channel, &message, flags);
}

int kill(pid_t target, int number) {
  long answer = number ? ask(SIGNAL, target, number, NULL, 0, "") : GO_AHEAD;
  return answer == DONE ? 0 : with_errno(answer ?: APPROVED_CALL(kill, target, number));
}

int killpg(pid_t group, int number) { return group < 0 ? with_errno(-EINVAL) : kill(-group, number); }

/* Looking up a name is a read. The gate hears the results, so that the report can name a host and not its number. */
int getaddrinfo(const char *host, const char *service, const struct addrinfo *hints, struct addrinfo **found) {
  char thread_name[16] = "";
  KERNEL(prctl, PR_GET_NAME, thread_name);
  KERNEL(prctl, PR_SET_NAME, READING_THREAD);
  int error = NEXT(getaddrinfo)(host, service, hints, found);
  KERNEL(prctl, PR_SET_NAME, thread_name);
  for (struct addrinfo *each = error || !host ? NULL : *found; each; each = each->ai_next)
    ask(NAME_ADDRESS, 0, 0, each->ai_addr, each->ai_addrlen, host);
  return error;
}
