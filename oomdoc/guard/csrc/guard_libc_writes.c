/* The libc calls that open, create, rename or delete. */
#include "guard.h"

enum { RANDOM_LETTERS = 6, NAME_ATTEMPTS = 1000 };

/* Rust's tempfile crate, which safetensors uses, will rename this file with an inline system call. */
static bool is_rust_draft(const char *actual, int flags) {
  const char *name = (flags & O_EXCL) && guard_active() ? strrchr(actual, '/') : NULL;
  return name && !strncmp(name, "/.tmp", strlen("/.tmp")) && strlen(name) == strlen("/.tmp") + RANDOM_LETTERS;
}

static int open_for(const void *caller, int folder, const char *path, int flags, mode_t mode) {
  char buffer[PATH_MAX];
  if (!(path = guard_opening(folder, path, flags, buffer))) return -1;
  if (caller && is_rust_draft(path, flags)) guard_trap_syscalls_near(caller);
  return with_errno(KERNEL(openat, folder, path, flags, mode));
}

#define OPEN_WITH_OPTIONAL_MODE(folder)                                                                                \
  ({                                                                                                                   \
    va_list rest;                                                                                                      \
    va_start(rest, flags);                                                                                             \
    mode_t mode = (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0;                    \
    va_end(rest);                                                                                                      \
    open_for(__builtin_return_address(0), folder, path, flags, mode);                                                  \
  })

static int flags_of(const char *mode) {
  size_t length = strcspn(mode, ",");
  int flags = mode[0] == 'w' ? O_CREAT | O_TRUNC : mode[0] == 'a' ? O_CREAT : 0;
  if (flags && memchr(mode, 'x', length)) flags |= O_EXCL;
  return flags | (memchr(mode, '+', length) ? O_RDWR : flags ? O_WRONLY : O_RDONLY);
}

static FILE *open_stream(const char *path, const char *mode) {
  char buffer[PATH_MAX];
  path = guard_opening(AT_FDCWD, path, flags_of(mode), buffer);
  return path ? NEXT(fopen)(path, mode) : NULL;
}

static FILE *reopen_stream(const char *path, const char *mode, FILE *stream) {
  char buffer[PATH_MAX];
  if (path) path = guard_opening(AT_FDCWD, path, flags_of(mode), buffer);
  else if (flags_of(mode) == O_RDONLY) return NEXT(freopen)(NULL, mode, stream);
  else if ((path = guard_changing_descriptor(fileno(stream), buffer)) && !path[0])
    return NEXT(freopen)(NULL, mode, stream);
  return path ? NEXT(freopen)(path, mode, stream) : NULL;
}

/* Makes a file, or a folder, under a name that nothing has yet. */
static int make_temporary(char *pattern, int suffix_length, int flags, bool is_folder) {
  long start = (long)strlen(pattern) - suffix_length - RANDOM_LETTERS;
  if (suffix_length < 0 || start < 0 || strspn(pattern + start, "X") < RANDOM_LETTERS) return with_errno(-EINVAL);
  flags = (flags & ~O_ACCMODE) | O_RDWR | O_CREAT | O_EXCL;
  for (int attempt = 0; attempt < NAME_ATTEMPTS; attempt++) {
    guard_randomize(pattern + start, RANDOM_LETTERS);
    int result = is_folder ? mkdir(pattern, 0700) : open_for(NULL, AT_FDCWD, pattern, flags, 0600);
    if (result >= 0 || errno != EEXIST) return result;
  }
  return -1;
}

static int truncate_path(const char *path, off_t length) {
  char buffer[PATH_MAX];
  path = guard_opening(AT_FDCWD, path, O_WRONLY | (length ? 0 : O_TRUNC), buffer);
  return path ? with_errno(KERNEL(truncate, path, length)) : -1;
}

#define DEFINE_OPENS(bits)                                                                                             \
  int open##bits(const char *path, int flags, ...) { return OPEN_WITH_OPTIONAL_MODE(AT_FDCWD); }                       \
  int openat##bits(int folder, const char *path, int flags, ...) { return OPEN_WITH_OPTIONAL_MODE(folder); }           \
  int __open##bits##_2(const char *path, int flags) { return open_for(NULL, AT_FDCWD, path, flags, 0); }               \
  int __openat##bits##_2(int folder, const char *path, int flags) { return open_for(NULL, folder, path, flags, 0); }   \
  int creat##bits(const char *path, mode_t mode) {                                                                     \
    return open_for(NULL, AT_FDCWD, path, O_WRONLY | O_CREAT | O_TRUNC, mode);                                         \
  }                                                                                                                    \
  FILE *fopen##bits(const char *path, const char *mode) { return open_stream(path, mode); }                            \
  FILE *freopen##bits(const char *path, const char *mode, FILE *stream) { return reopen_stream(path, mode, stream); }  \
  int truncate##bits(const char *path, off##bits##_t length) { return truncate_path(path, length); }                   \
  int mkstemp##bits(char *pattern) { return make_temporary(pattern, 0, 0, false); }                                    \
  int mkostemp##bits(char *pattern, int flags) { return make_temporary(pattern, 0, flags, false); }                    \
  int mkstemps##bits(char *pattern, int suffix) { return make_temporary(pattern, suffix, 0, false); }                  \
  int mkostemps##bits(char *pattern, int suffix, int flags) { return make_temporary(pattern, suffix, flags, false); }
DEFINE_OPENS()
DEFINE_OPENS(64)

char *mkdtemp(char *pattern) { return make_temporary(pattern, 0, 0, true) ? NULL : pattern; }

int mkdirat(int folder, const char *path, mode_t mode) {
  char buffer[PATH_MAX];
  path = guard_creating(folder, path, true, buffer);
  return path ? with_errno(KERNEL(mkdirat, folder, path, mode)) : -1;
}
int mkdir(const char *path, mode_t mode) { return mkdirat(AT_FDCWD, path, mode); }

static int make_node(int folder, const char *path, mode_t mode, dev_t device) {
  char buffer[PATH_MAX];
  path = guard_creating(folder, path, false, buffer);
  return path ? with_errno(KERNEL(mknodat, folder, path, mode, device)) : -1;
}
int mknodat(int folder, const char *path, mode_t mode, dev_t device) { return make_node(folder, path, mode, device); }
int mknod(const char *path, mode_t mode, dev_t device) { return make_node(AT_FDCWD, path, mode, device); }
int __xmknodat(int version, int folder, const char *path, mode_t mode, dev_t *device) {
  return make_node(folder, path, mode, *device);
}
int __xmknod(int version, const char *path, mode_t mode, dev_t *device) {
  return make_node(AT_FDCWD, path, mode, *device);
}
int mkfifoat(int folder, const char *path, mode_t mode) { return make_node(folder, path, mode | S_IFIFO, 0); }
int mkfifo(const char *path, mode_t mode) { return make_node(AT_FDCWD, path, mode | S_IFIFO, 0); }

int symlinkat(const char *target, int folder, const char *path) {
  char buffer[PATH_MAX];
  path = guard_creating(folder, path, false, buffer);
  return path ? with_errno(KERNEL(symlinkat, target, folder, path)) : -1;
}
int symlink(const char *target, const char *path) { return symlinkat(target, AT_FDCWD, path); }

int linkat(int from_folder, const char *from, int to_folder, const char *to, int flags) {
  return with_errno(guard_link(from_folder, from, to_folder, to, flags));
}
int link(const char *from, const char *to) { return linkat(AT_FDCWD, from, AT_FDCWD, to, 0); }

int renameat2(int from_folder, const char *from, int to_folder, const char *to, unsigned flags) {
  return with_errno(guard_rename(from_folder, from, to_folder, to, flags));
}
int renameat(int from_folder, const char *from, int to_folder, const char *to) {
  return with_errno(guard_rename(from_folder, from, to_folder, to, 0));
}
int rename(const char *from, const char *to) { return renameat(AT_FDCWD, from, AT_FDCWD, to); }

int unlinkat(int folder, const char *path, int flags) { return with_errno(guard_unlink(folder, path, flags)); }
int unlink(const char *path) { return unlinkat(AT_FDCWD, path, 0); }
int rmdir(const char *path) { return unlinkat(AT_FDCWD, path, AT_REMOVEDIR); }
int remove(const char *path) {
  int error = guard_unlink(AT_FDCWD, path, 0);
  return error == -EISDIR ? rmdir(path) : with_errno(error);
}

/* libc would make this file in /tmp itself, past the guard. */
FILE *tmpfile(void) {
  char path[PATH_MAX];
  if (with_errno(guard_join(path, guard_variable(environ, "TMPDIR") ?: "/tmp", "/tmpfile-XXXXXX", ""))) return NULL;
  int file = make_temporary(path, 0, 0, false);
  if (file >= 0) unlink(path);
  return file < 0 ? NULL : fdopen(file, "w+");
}
FILE *tmpfile64(void) { return tmpfile(); }

/* Shared memory is a file in /dev/shm, which libc would open past the guard. A new segment goes to the private folder
 * there that OOMDOC_SHARED_MEMORY names. One that exists is found in that folder or in one above it. */
static int shared_memory_path(const char *name, char *path) {
  name += strspn(name, "/");
  if (!name[0] || strchr(name, '/')) return -EINVAL;
  const char *own_folder = guard_variable(environ, "OOMDOC_SHARED_MEMORY");
  int error = guard_join(path, "/dev/shm/", name, "");
  if (error || !own_folder || !own_folder[0] || guard_passes(path)) return error;
  char folder[PATH_MAX];
  if ((error = guard_join(folder, own_folder, "", ""))) return error;
  for (; guard_is_within(folder, "/dev/shm"); *strrchr(folder, '/') = 0)
    if (!guard_join(path, folder, "/", name) && !access(path, F_OK)) return 0;
  return guard_join(path, own_folder, "/", name);
}

int shm_open(const char *name, int flags, mode_t mode) {
  char path[PATH_MAX];
  int error = shared_memory_path(name, path);
  return error ? with_errno(error) : open_for(NULL, AT_FDCWD, path, flags | O_NOFOLLOW | O_CLOEXEC, mode);
}

int shm_unlink(const char *name) {
  char path[PATH_MAX];
  return with_errno(shared_memory_path(name, path) ?: guard_unlink(AT_FDCWD, path, 0));
}
