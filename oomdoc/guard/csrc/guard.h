/* The native guard: a copy-on-write overlay in libc calls, inert unless OOMDOC_SHADOW names a folder.
 * guard_gate.c has the calls that reach other processes; the rest is about files.
 *
 * All of the overlay's state is in that folder, so threads, forks and children share one view without a lock:
 *   files/<path>                    what the script wrote; it wins over the real tree
 *   origins/<path>/.oomdoc-origin   a symlink: the real path that was renamed to <path>, or "-" if deleted
 *   changed                         one mapped byte, zero until something is diverted
 *
 * Include this header first. Functions that return a number give -errno on failure, as the kernel does.
 */
#ifndef OOMDOC_GUARD_H
#define OOMDOC_GUARD_H

/* These would rename or inline the functions that the guard defines. */
#undef _FORTIFY_SOURCE
#undef _FILE_OFFSET_BITS
#undef _TIME_BITS
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Older headers know nothing of openat2. */
#ifndef SYS_openat2
#define SYS_openat2 437
#endif

#define ORIGIN_MARK ".oomdoc-origin"
#define DELETED "-"

/* libc's own version of a function that the guard replaces. */
#define NEXT(name)                                                                                                     \
  ({                                                                                                                   \
    static void *next;                                                                                                 \
    if (!__atomic_load_n(&next, __ATOMIC_RELAXED)) __atomic_store_n(&next, dlsym(RTLD_NEXT, #name), __ATOMIC_RELAXED); \
    (__typeof__(&name))next;                                                                                           \
  })

/* A system call that goes past the guard and leaves errno alone. */
#define KERNEL(...) KERNEL_PADDED(__VA_ARGS__, 0, 0, 0, 0, 0, 0)
#define KERNEL_PADDED(name, a, b, c, d, e, ...)                                                                        \
  guard_kernel(SYS_##name, (long)(a), (long)(b), (long)(c), (long)(d), (long)(e), 0)

/* What a path means to the script. */
struct place {
  char path[PATH_MAX];   /* absolute and free of symlinks, as the script sees it; "" is the root */
  char source[PATH_MAX]; /* the real file that shows through here, if `in_source` */
  char actual[PATH_MAX]; /* what to hand to the kernel */
  mode_t mode;           /* 0 if nothing is here */
  bool in_source;
  bool in_shadow;    /* files/<path> exists */
  bool has_origins;  /* origins/<path> exists */
  bool passes;       /* writes here are not diverted */
  bool rerouted;     /* the kernel would take the script's own spelling somewhere else */
  bool wants_folder; /* it was spelled with a final slash */
  bool ends_in_dots; /* it was spelled with a final . or .. */
};

enum lookup {
  FOLLOW = 1,    /* follow a final symlink */
  READ_ONLY = 2, /* only `actual` and `rerouted` are needed, which allows a short cut */
};

struct listing {
  struct dirent64 *entries;
  size_t count, capacity;
};

#pragma GCC visibility push(hidden)

/* guard_settings.c */
bool guard_active(void);
bool guard_has_diverted(void);
void guard_note_diverted(void);
const char *guard_shadow(void);
const char *guard_writable(void);
bool guard_passes(const char *path);
const char *guard_gate(void);
bool guard_is_download(const char *path, mode_t mode);
bool guard_is_within(const char *path, const char *folder);
int guard_join(char *joined, const char *first, const char *second, const char *third);
int guard_shadow_path(char *joined, const char *area, const char *path);
bool guard_strip_shadow(char *path);
const char *guard_variable(char *const *environment, const char *name);
void guard_randomize(char *letters, size_t count);

/* guard_lookup.c */
int guard_find(int folder, const char *path, int lookup, struct place *place);
int guard_descend(struct place *place, const char *name);
int guard_descriptor_path(int descriptor, char *path);
mode_t guard_mode(const char *actual);
const char *guard_reading(int folder, const char *path, int at_flags, char *buffer);

/* guard_shadow.c */
int guard_make_room(struct place *place);
int guard_copy_up(struct place *place, bool with_content);
int guard_move(const char *from, const char *to, mode_t mode);
int guard_set_origin(const struct place *place, const char *origin);
int guard_move_origins(const struct place *from, const struct place *to);
int guard_erase(const struct place *place);

/* guard_changes.c; those that return a path give NULL and set errno on failure */
const char *guard_opening(int folder, const char *path, int flags, char *buffer);
const char *guard_creating(int folder, const char *path, bool is_folder, char *buffer);
const char *guard_changing(int folder, const char *path, int at_flags, char *buffer);
const char *guard_changing_descriptor(int descriptor, char *buffer);
int guard_unlink(int folder, const char *path, int flags);
int guard_rename(int from_folder, const char *from, int to_folder, const char *to, unsigned flags);
int guard_link(int from_folder, const char *from, int to_folder, const char *to, int flags);

/* guard_gate.c */
int guard_ask_to_open(const char *path);
int guard_ask_to_start(const char *program, const char *folders);

/* guard_listing.c */
int guard_read_folder(const char *actual, struct listing *listing);
int guard_list(const struct place *place, struct listing *listing);

/* guard_syscalls.c */
long guard_kernel(long number, long a, long b, long c, long d, long e, long f);
void guard_trap_syscalls_near(const void *code);

#pragma GCC visibility pop

/* From the kernel's convention to libc's. */
static inline long with_errno(long result) {
  if (result >= 0 || result < -4095) return result;
  errno = -result;
  return -1;
}

#endif
