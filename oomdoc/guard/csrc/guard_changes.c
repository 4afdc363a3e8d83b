/* What each kind of change does to the script's view, with the errors that the kernel would give. */
#include "guard.h"

#include <fnmatch.h>

enum { NO_REPLACE = 1 }; /* RENAME_NOREPLACE */

static const char *actual_or_errno(int error, const struct place *place, char *buffer) {
  if (!error) return strcpy(buffer, place->actual);
  errno = -error;
  return NULL;
}

static int find_existing(int folder, const char *path, int lookup, struct place *place) {
  int error = guard_find(folder, path, lookup, place);
  return error ? error : place->mode ? 0 : -ENOENT;
}

/* What a real run could not write, a virtual one cannot either: scripts choose their folders that way. */
static int check_parent_writable(const struct place *place) {
  char parent[PATH_MAX], buffer[PATH_MAX];
  strcpy(parent, place->path);
  char *slash = strrchr(parent, '/');
  if (!slash) return -EBUSY;
  slash[1] = 0;
  const char *actual = guard_reading(AT_FDCWD, parent, 0, buffer);
  return actual ? KERNEL(faccessat, AT_FDCWD, actual, W_OK) : -errno;
}

static int prepare_entry(struct place *place) {
  if (place->passes) return 0;
  int error = check_parent_writable(place);
  return error ? error : guard_make_room(place);
}

/* What is written to a FIFO, a disk or a serial port (ttyS0, ttyUSB0) arrives somewhere, and cannot be diverted. */
static bool is_channel(const struct place *place) {
  bool is_serial_port = !fnmatch("/dev/tty[A-Z]*", place->path, 0);
  return S_ISFIFO(place->mode) || S_ISBLK(place->mode) || is_serial_port;
}

static int prepare_open(struct place *place, int flags) {
  if ((flags & O_TMPFILE) == O_TMPFILE) {
    if (!S_ISDIR(place->mode)) return place->mode ? -ENOTDIR : -ENOENT;
    return place->passes ? 0 : guard_shadow_path(place->actual, "", "");
  }
  if (!place->mode) return !(flags & O_CREAT) ? -ENOENT : place->wants_folder ? -EISDIR : prepare_entry(place);
  if ((flags & O_CREAT) && (flags & O_EXCL)) return -EEXIST;
  bool writes = (flags & O_ACCMODE) != O_RDONLY || (flags & O_TRUNC);
  if (!writes || place->passes || place->in_shadow) return 0;
  if (!S_ISREG(place->mode)) return is_channel(place) ? guard_ask_to_open(place->actual) : 0;
  int error = KERNEL(faccessat, AT_FDCWD, place->actual, W_OK);
  return error ? error : guard_copy_up(place, !(flags & O_TRUNC));
}

__attribute__((noinline)) static const char *open_to_write(int folder, const char *path, int flags, char *buffer) {
  struct place place;
  bool follow = !(flags & O_NOFOLLOW) && !((flags & O_CREAT) && (flags & O_EXCL));
  int error = guard_find(folder, path, follow ? FOLLOW : 0, &place);
  return actual_or_errno(error ? error : prepare_open(&place, flags), &place, buffer);
}

/* The path to open in place of `path`. */
const char *guard_opening(int folder, const char *path, int flags, char *buffer) {
  bool may_write = !(flags & O_PATH) && (flags & (O_ACCMODE | O_CREAT | O_TRUNC));
  if (may_write && guard_active()) return open_to_write(folder, path, flags, buffer);
  return guard_reading(folder, path, flags & O_NOFOLLOW ? AT_SYMLINK_NOFOLLOW : 0, buffer);
}

/* Where to make a new folder, link, FIFO or socket. */
const char *guard_creating(int folder, const char *path, bool is_folder, char *buffer) {
  if (!guard_active()) return guard_reading(folder, path, 0, buffer);
  struct place place;
  int error = guard_find(folder, path, 0, &place);
  if (!error && place.mode) error = -EEXIST;
  if (!error && place.wants_folder && !is_folder) error = -ENOENT;
  return actual_or_errno(error ? error : prepare_entry(&place), &place, buffer);
}

/* A stand-in takes the changes of mode, owner or time that have no copy to go to. */
static int ignore_change(struct place *place) {
  int error = guard_shadow_path(place->actual, "/ignored", "");
  if (!error) KERNEL(mkdirat, AT_FDCWD, place->actual, 0700);
  return error;
}

static int prepare_change(struct place *place) {
  if (place->passes || guard_is_within(place->actual, guard_shadow())) return 0;
  return S_ISREG(place->mode) || S_ISLNK(place->mode) ? guard_copy_up(place, true) : ignore_change(place);
}

/* The path whose attributes to change, or "" to use the descriptor itself. */
const char *guard_changing_descriptor(int descriptor, char *buffer) {
  if (!guard_active()) return "";
  long flags = KERNEL(fcntl, descriptor, F_GETFL);
  /* One that is open for writing has been through the guard already. */
  if (descriptor != AT_FDCWD && (flags < 0 || (flags & O_ACCMODE) != O_RDONLY)) return "";
  int error = guard_descriptor_path(descriptor, buffer);
  if (error == -ENOTDIR || (!error && guard_passes(buffer))) return "";
  struct place place;
  bool still_there = !error && !find_existing(AT_FDCWD, buffer, 0, &place);
  return actual_or_errno(still_there ? prepare_change(&place) : ignore_change(&place), &place, buffer);
}

/* The path whose attributes to change in place of `path`. */
const char *guard_changing(int folder, const char *path, int at_flags, char *buffer) {
  if (!guard_active()) return guard_reading(folder, path, at_flags, buffer);
  if ((at_flags & AT_EMPTY_PATH) && (!path || !path[0])) return guard_changing_descriptor(folder, buffer);
  struct place place;
  int error = find_existing(folder, path, at_flags & AT_SYMLINK_NOFOLLOW ? 0 : FOLLOW, &place);
  return actual_or_errno(error ? error : prepare_change(&place), &place, buffer);
}

static int check_empty(const struct place *place) {
  struct listing listing = {0};
  int error = guard_list(place, &listing);
  free(listing.entries);
  return error ? error : listing.count ? -ENOTEMPTY : 0;
}

int guard_unlink(int folder, const char *path, int flags) {
  if (!guard_active()) return KERNEL(unlinkat, folder, path, flags);
  struct place place;
  int error = find_existing(folder, path, 0, &place);
  if (error) return error;
  if (!(flags & AT_REMOVEDIR) && S_ISDIR(place.mode)) return -EISDIR;
  if ((flags & AT_REMOVEDIR) && !S_ISDIR(place.mode)) return -ENOTDIR;
  if (place.ends_in_dots) return -EINVAL;
  if (place.passes) return KERNEL(unlinkat, AT_FDCWD, place.actual, flags);
  if ((error = check_parent_writable(&place)) || (S_ISDIR(place.mode) && (error = check_empty(&place)))) return error;
  return guard_erase(&place);
}

static bool is_same_file(const struct place *first, const struct place *second) {
  struct stat one, other;
  return second->mode && !KERNEL(newfstatat, AT_FDCWD, first->actual, &one, AT_SYMLINK_NOFOLLOW) &&
         !KERNEL(newfstatat, AT_FDCWD, second->actual, &other, AT_SYMLINK_NOFOLLOW) && one.st_dev == other.st_dev &&
         one.st_ino == other.st_ino;
}

static int check_rename(const struct place *from, const struct place *to) {
  if (to->wants_folder && !S_ISDIR(from->mode)) return -ENOTDIR;
  if (guard_is_within(to->path, from->path)) return -EINVAL;
  if (guard_is_within(from->path, to->path)) return -ENOTEMPTY;
  if (!to->mode) return 0;
  if (!S_ISDIR(to->mode)) return S_ISDIR(from->mode) ? -ENOTDIR : 0;
  return S_ISDIR(from->mode) ? check_empty(to) : -EISDIR;
}

static int rename_out_of_guard(struct place *from, const struct place *to) {
  /* On this error mv and shutil.move copy the folder instead. */
  if (S_ISDIR(from->mode) && (from->in_source || from->has_origins)) return -EXDEV;
  int error = guard_copy_up(from, true);
  if (error || (error = guard_move(from->actual, to->actual, from->mode))) return error;
  from->in_shadow = false;
  return guard_erase(from);
}

/* Real files are not copied, however large: the new name gets a mark that says where they are. */
static int rename_under_guard(struct place *from, struct place *to) {
  bool is_folder = S_ISDIR(from->mode), moves = from->passes || from->in_shadow;
  bool shows_source = !from->passes && from->in_source && (is_folder || !from->in_shadow);
  int error = prepare_entry(to);
  if (!error && moves && !from->passes) error = guard_make_room(from);
  if (!error && moves) error = guard_move(from->actual, to->actual, from->mode);
  if (!error && is_folder) error = guard_move_origins(from, to);
  if (!error && (shows_source || to->in_source || to->has_origins))
    error = guard_set_origin(to, shows_source ? from->source : DELETED);
  if (!error && !moves && to->in_shadow) error = KERNEL(unlinkat, AT_FDCWD, to->actual, is_folder ? AT_REMOVEDIR : 0);
  from->in_shadow = false;
  return error || from->passes ? error : guard_erase(from);
}

int guard_rename(int from_folder, const char *from_path, int to_folder, const char *to_path, unsigned flags) {
  if (!guard_active() && !flags) return KERNEL(renameat, from_folder, from_path, to_folder, to_path);
  if (!guard_active()) return KERNEL(renameat2, from_folder, from_path, to_folder, to_path, flags);
  struct place from, to;
  int error = guard_find(from_folder, from_path, 0, &from);
  if (error || (error = guard_find(to_folder, to_path, 0, &to))) return error;
  if (!from.mode) return -ENOENT;
  if (from.ends_in_dots || to.ends_in_dots) return -EBUSY;
  if (from.passes && to.passes && flags) return KERNEL(renameat2, AT_FDCWD, from.actual, AT_FDCWD, to.actual, flags);
  if (flags & ~NO_REPLACE) return -EINVAL;
  if (flags && to.mode) return -EEXIST;
  if (is_same_file(&from, &to)) return 0;
  if ((error = check_rename(&from, &to))) return error;
  if (from.passes && to.passes) return guard_move(from.actual, to.actual, from.mode);
  if (!from.passes && (error = check_parent_writable(&from))) return error;
  return to.passes ? rename_out_of_guard(&from, &to) : rename_under_guard(&from, &to);
}

/* The link is to the copy: one to the real file would be a way to write to it. */
int guard_link(int from_folder, const char *from_path, int to_folder, const char *to_path, int flags) {
  if (!guard_active()) return KERNEL(linkat, from_folder, from_path, to_folder, to_path, flags);
  char from_buffer[PATH_MAX], to_buffer[PATH_MAX];
  int at_flags = (flags & AT_EMPTY_PATH) | (flags & AT_SYMLINK_FOLLOW ? 0 : AT_SYMLINK_NOFOLLOW);
  const char *from = guard_changing(from_folder, from_path, at_flags, from_buffer);
  const char *to = from ? guard_creating(to_folder, to_path, false, to_buffer) : NULL;
  return to ? KERNEL(linkat, from_folder, from, to_folder, to, flags) : -errno;
}
