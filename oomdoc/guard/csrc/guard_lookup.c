/* Resolves a path one name at a time in the script's view: the shadow laid over the real tree. */
#include "guard.h"

#include <stdint.h>

enum { MAX_SYMLINKS = 40, START_OVER = 1 };
enum { NO_SYMLINKS = 0x04 }; /* RESOLVE_NO_SYMLINKS */

mode_t guard_mode(const char *actual) {
  struct stat status;
  return KERNEL(newfstatat, AT_FDCWD, actual, &status, AT_SYMLINK_NOFOLLOW) ? 0 : status.st_mode;
}

static int read_link(const char *actual, char *target) {
  long length = KERNEL(readlinkat, AT_FDCWD, actual, target, PATH_MAX - 1);
  if (length < 0) return length;
  target[length] = 0;
  return 0;
}

/* Where the kernel has a descriptor, or the working folder. */
int guard_descriptor_path(int descriptor, char *path) {
  int error;
  if (descriptor == AT_FDCWD) {
    error = KERNEL(getcwd, path, PATH_MAX);
  } else {
    char link[40];
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    error = read_link(link, path);
    if (error && KERNEL(fcntl, descriptor, F_GETFD) < 0) return -EBADF;
  }
  return error < 0 ? error : path[0] == '/' ? 0 : -ENOTDIR;
}

static void start_at_root(struct place *place) {
  place->path[0] = place->source[0] = 0;
  strcpy(place->actual, "/");
  place->mode = S_IFDIR;
  place->in_source = true;
  place->in_shadow = place->has_origins = guard_has_diverted();
  place->passes = false;
}

static int apply_origin(struct place *place) {
  char mark[PATH_MAX];
  int error = guard_shadow_path(mark, "/origins", place->path);
  if (error) return error;
  place->has_origins = guard_mode(mark);
  if (!place->has_origins) return 0;
  if ((error = guard_join(mark, mark, "/", ORIGIN_MARK))) return error;
  if (!read_link(mark, place->source)) place->in_source = place->source[0] == '/';
  return 0;
}

/* Moves `place` from a folder to its entry `name`. */
int guard_descend(struct place *place, const char *name) {
  if (strlen(name) > NAME_MAX) return -ENAMETOOLONG;
  int error = guard_join(place->path, place->path, "/", name);
  if (!error && place->in_source) error = guard_join(place->source, place->source, "/", name);
  if (error) return error;

  place->passes = place->passes || guard_passes(place->path);
  if (place->passes) {
    strcpy(place->source, place->path);
    place->in_source = true;
    place->in_shadow = place->has_origins = false;
  }
  if (place->has_origins && (error = apply_origin(place))) return error;

  struct stat real;
  if (place->in_source) {
    error = KERNEL(newfstatat, AT_FDCWD, place->source, &real, AT_SYMLINK_NOFOLLOW);
    if (error && error != -ENOENT && error != -ENOTDIR) return error;
    place->in_source = !error;
  }
  mode_t real_mode = place->in_source ? real.st_mode : 0;
  bool renamed = place->in_source && strcmp(place->source, place->path);

  mode_t shadow_mode = 0;
  if (place->in_shadow || renamed) {
    if ((error = guard_shadow_path(place->actual, "/files", place->path))) return error;
    /* A renamed folder is opened in the shadow, so that its descriptor tells its new name. */
    if (renamed && S_ISDIR(real_mode)) KERNEL(mkdirat, AT_FDCWD, place->actual, (real_mode & 07777) | S_IRWXU);
    shadow_mode = guard_mode(place->actual);
  }
  place->in_shadow = shadow_mode;

  /* A folder on both sides keeps its real identity; its twin in the shadow only holds files. */
  bool is_twin = S_ISDIR(shadow_mode) && S_ISDIR(real_mode) && !renamed;
  place->mode = shadow_mode && !is_twin ? shadow_mode : real_mode;
  if (!shadow_mode || is_twin) strcpy(place->actual, place->in_source ? place->source : place->path);
  if (strcmp(place->actual, place->path) || (!place->mode && place->has_origins)) place->rerouted = true;
  return 0;
}

/* Below an untouched folder only a symlink or .. leads back to a change, and one call rules them out. */
static bool is_untouched_below(const struct place *place, const char *rest) {
  if (place->in_shadow || place->has_origins || place->rerouted || strstr(rest, "..")) return false;
  char whole[PATH_MAX];
  if (guard_join(whole, place->path, "/", rest)) return false;
  struct {
    uint64_t flags, mode, resolve;
  } how = {O_PATH | O_CLOEXEC, 0, NO_SYMLINKS};
  long file = KERNEL(openat2, AT_FDCWD, whole, &how, sizeof how);
  if (file >= 0) KERNEL(close, file);
  return file >= 0 || file == -ENOENT;
}

/* Replaces the name that `place` ends in by `replacement`, and leaves the whole path in `pending`. */
static int respell(struct place *place, const char *replacement, const char *rest, char *pending) {
  char *slash = strrchr(place->path, '/');
  if (replacement[0] == '/') place->path[0] = 0;
  else if (slash) *slash = 0;
  int error = guard_join(place->path, place->path, "/", replacement);
  if (!error) error = guard_join(place->path, place->path, rest, "");
  if (error) return error;
  strcpy(pending, place->path);
  return START_OVER;
}

/* /proc/self/fd/1 is an open file and not a path. Only a write to a real file that was opened for reading needs
 * the guard, and the link's own mode tells how it was opened. */
static bool is_for_kernel_to_follow(const struct place *link, const char *target, int lookup) {
  if (!guard_is_within(link->path, "/proc")) return false;
  return (lookup & READ_ONLY) || (link->mode & S_IWUSR) || target[0] != '/' || !guard_mode(target);
}

static int walk(char *pending, int lookup, struct place *place, int *symlinks) {
  bool may_cut_short = lookup & READ_ONLY;
  start_at_root(place);
  for (const char *rest = pending; *(rest += strspn(rest, "/"));) {
    if (!S_ISDIR(place->mode)) return place->mode ? -ENOTDIR : -ENOENT;
    if (may_cut_short && !place->in_shadow && !place->has_origins) {
      if (is_untouched_below(place, rest)) return 0;
      may_cut_short = false;
    }
    char name[NAME_MAX + 1];
    size_t length = strcspn(rest, "/");
    if (length > NAME_MAX) return -ENAMETOOLONG;
    *(char *)mempcpy(name, rest, length) = 0;
    rest += length;
    if (!strcmp(name, ".")) continue;
    if (!strcmp(name, "..")) return respell(place, ".", rest, pending);

    int error = guard_descend(place, name);
    if (error) return error;
    if (!S_ISLNK(place->mode)) continue;
    bool is_last = !rest[strspn(rest, "/")];
    if (is_last && !(lookup & FOLLOW)) return 0;
    if (++*symlinks > MAX_SYMLINKS) return -ELOOP;
    char target[PATH_MAX];
    if ((error = read_link(place->actual, target))) return error;
    if (!*rest && is_for_kernel_to_follow(place, target, lookup)) return 0;
    if (guard_strip_shadow(target)) place->rerouted = true;
    return respell(place, target, rest, pending);
  }
  return 0;
}

static void note_spelling(const char *path, struct place *place) {
  const char *end = path + strlen(path);
  place->wants_folder = end[-1] == '/';
  while (end > path && end[-1] == '/') end--;
  const char *name = end;
  while (name > path && name[-1] != '/') name--;
  place->ends_in_dots = end - name <= 2 && !strncmp(name, "..", end - name);
}

/* Succeeds with mode 0 if only the last name is missing. */
int guard_find(int folder, const char *path, int lookup, struct place *place) {
  place->rerouted = false;
  if (!path) return -EFAULT;
  if (!path[0]) return -ENOENT;
  char pending[PATH_MAX];
  pending[0] = 0;
  int result = path[0] == '/' ? 0 : guard_descriptor_path(folder, pending);
  if (result) return result;
  place->rerouted = guard_strip_shadow(pending);
  if ((result = guard_join(pending, pending, "/", path))) return result;
  note_spelling(path, place);
  int symlinks = 0;
  while ((result = walk(pending, lookup, place, &symlinks)) == START_OVER) continue;
  if (!result && !place->rerouted && guard_is_download(place->path, place->mode)) place->passes = true;
  if (!result && place->wants_folder && place->mode && !S_ISDIR(place->mode)) return -ENOTDIR;
  return result;
}

__attribute__((noinline)) static const char *reroute(int folder, const char *path, int at_flags, char *buffer) {
  struct place place;
  bool follow = !(at_flags & AT_SYMLINK_NOFOLLOW) || path[strlen(path) - 1] == '/';
  int error = guard_find(folder, path, READ_ONLY | (follow ? FOLLOW : 0), &place);
  if (!place.rerouted) return path;
  if (!error && place.mode) return strcpy(buffer, place.actual);
  errno = error ? -error : ENOENT;
  return NULL;
}

/* The path to read in place of `path`, or NULL with errno set. */
const char *guard_reading(int folder, const char *path, int at_flags, char *buffer) {
  if (path) return path[0] && guard_has_diverted() ? reroute(folder, path, at_flags, buffer) : path;
  if (at_flags & AT_EMPTY_PATH) return "";
  errno = EFAULT;
  return NULL;
}
