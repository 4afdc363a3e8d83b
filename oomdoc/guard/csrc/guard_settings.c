/* The guard's settings, read once from the environment, and small helpers for paths. */
#include "guard.h"

#include <pthread.h>
#include <sys/mman.h>
#include <time.h>

static pthread_once_t once = PTHREAD_ONCE_INIT;
static char shadow[PATH_MAX];
static char writable[8 * PATH_MAX];
static char gate[PATH_MAX];
static __thread const char *download_caches;
static char assume_diverted = 1;
static volatile char *diverted = &assume_diverted;

const char *guard_variable(char *const *environment, const char *name) {
  size_t length = strlen(name);
  for (; environment && *environment; environment++)
    if (!strncmp(*environment, name, length) && (*environment)[length] == '=') return *environment + length + 1;
  return NULL;
}

static void share_diverted_flag(void) {
  char path[PATH_MAX];
  if (guard_shadow_path(path, "/changed", "")) return;
  long file = KERNEL(openat, AT_FDCWD, path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  if (file < 0) return;
  /* With its space reserved: a write to a sparse page of a full disk would kill the process with SIGBUS. */
  if (!posix_fallocate(file, 0, 1)) {
    long address = KERNEL(mmap, NULL, 1, PROT_READ | PROT_WRITE, MAP_SHARED, file);
    if (address > 0) diverted = (char *)address;
  }
  KERNEL(close, file);
}

static void read_settings(void) {
  const char *folder = guard_variable(environ, "OOMDOC_SHADOW");
  const char *prefixes = guard_variable(environ, "OOMDOC_WRITABLE");
  if (!folder || folder[0] != '/' || guard_join(shadow, folder, "", "")) return;
  for (size_t end = strlen(shadow); end > 1 && shadow[end - 1] == '/'; end--) shadow[end - 1] = 0;
  if (prefixes && strlen(prefixes) < sizeof writable) strcpy(writable, prefixes);
  guard_join(gate, guard_variable(environ, "OOMDOC_GATE") ?: "", "", "");
  share_diverted_flag();
}

/* Another library's constructor may open a file before this one runs, so every entry point asks. */
bool guard_active(void) {
  pthread_once(&once, read_settings);
  return shadow[0];
}

__attribute__((constructor)) static void start_before_the_environment_changes(void) { guard_active(); }

/* For a fork that is to have a shadow of its own: call it after changing the variables. */
void oomdoc_guard_restart(void) {
  guard_active();
  shadow[0] = writable[0] = gate[0] = 0, diverted = &assume_diverted;
  read_settings();
}

bool guard_has_diverted(void) { return guard_active() && *diverted; }
void guard_note_diverted(void) { *diverted = 1; }
const char *guard_shadow(void) { return shadow; }
const char *guard_writable(void) { return writable; }
const char *guard_gate(void) { return gate; }

static bool starts_with_folder(const char *path, const char *folder, size_t length) {
  return !strncmp(path, folder, length) && (path[length] == '/' || !path[length]);
}

bool guard_is_within(const char *path, const char *folder) { return starts_with_folder(path, folder, strlen(folder)); }

/* Steps through the absolute paths in a list like OOMDOC_WRITABLE. */
static const char *next_prefix(const char **rest, size_t *length) {
  while (**rest) {
    const char *prefix = *rest, *end = strchrnul(prefix, ':');
    *rest = *end ? end + 1 : end;
    while (end > prefix && end[-1] == '/') end--;
    *length = end - prefix;
    if (prefix[0] == '/') return prefix;
  }
  return NULL;
}

/* A final star stands for the rest of a name. */
static bool matches_prefix(const char *path, const char *prefix, size_t length) {
  return length && prefix[length - 1] == '*' ? !strncmp(path, prefix, length - 1)
                                             : starts_with_folder(path, prefix, length);
}

bool guard_passes(const char *path) {
  size_t length;
  for (const char *rest = writable, *prefix; (prefix = next_prefix(&rest, &length));)
    if (matches_prefix(path, prefix, length)) return true;
  bool is_own_process = !strncmp(path, "/proc/", strlen("/proc/")) && atol(path + strlen("/proc/")) == KERNEL(getpid);
  return is_own_process || guard_is_within(path, shadow);
}

/* Lets this thread really write to a list of caches, until it is called with NULL. The caller keeps the text. */
void oomdoc_guard_download_into(const char *caches) { download_caches = caches; }

/* A finished file under refs/ says which commit of a model to load, and the user's own jobs rely on it. */
static bool is_hub_ref(const char *path_in_cache, mode_t mode) {
  return S_ISREG(mode) && strstr(path_in_cache, "/refs/") && strcmp(strrchr(path_in_cache, '.') ?: "", ".tmp");
}

bool guard_is_download(const char *path, mode_t mode) {
  size_t length;
  for (const char *rest = download_caches ?: "", *cache; (cache = next_prefix(&rest, &length));)
    if (starts_with_folder(path, cache, length)) return !is_hub_ref(path + length, mode);
  return false;
}

/* Concatenates into PATH_MAX bytes. `first` may be `joined` itself. */
int guard_join(char *joined, const char *first, const char *second, const char *third) {
  size_t length = strlen(first);
  if (length + strlen(second) + strlen(third) >= PATH_MAX) return -ENAMETOOLONG;
  memmove(joined, first, length);
  strcpy(stpcpy(joined + length, second), third);
  return 0;
}

int guard_shadow_path(char *joined, const char *area, const char *path) {
  return guard_join(joined, shadow, area, path);
}

/* Turns <shadow>/files/<path> back into <path>. */
bool guard_strip_shadow(char *path) {
  size_t length = strlen(shadow);
  if (!length || strncmp(path, shadow, length) || strncmp(path + length, "/files/", strlen("/files/"))) return false;
  const char *rest = path + length + strlen("/files");
  memmove(path, rest, strlen(rest) + 1);
  return true;
}

/* Names need only be unlikely to collide: every user of them creates exclusively. */
void guard_randomize(char *letters, size_t count) {
  static const char alphabet[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";
  static unsigned long calls;
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  unsigned long state = (KERNEL(gettid) << 32 | now.tv_nsec) + __atomic_add_fetch(&calls, 1, __ATOMIC_RELAXED);
  while (count--) {
    state = state * 6364136223846793005UL + 1442695040888963407UL;
    letters[count] = alphabet[(state >> 33) % (sizeof alphabet - 1)];
  }
}
