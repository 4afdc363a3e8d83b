/* Keeps child processes under the guard, even those started with an environment of their own.
 * Nothing on the way to exec allocates, because it may run after vfork. */
#include "guard.h"

#include <spawn.h>

enum { VARIABLES = 4 };

static const char *library = "";

__attribute__((constructor)) static void find_own_library(void) {
  Dl_info found;
  if (dladdr(&library, &found) && found.dli_fname) library = found.dli_fname;
}

static size_t count_of(char *const *strings) {
  size_t count = 0;
  while (strings && strings[count]) count++;
  return count;
}

static bool lacks_shadow(char *const *environment) {
  const char *shadow = guard_variable(environment, "OOMDOC_SHADOW");
  return !shadow || shadow[0] != '/';
}

static bool lacks_library(char *const *environment) {
  const char *preloaded = guard_variable(environment, "LD_PRELOAD");
  return !preloaded || !strstr(preloaded, library);
}

static bool would_escape(char *const *environment) {
  return guard_active() && (lacks_shadow(environment) || lacks_library(environment));
}

static size_t text_bytes(char *const *environment) {
  const char *preloaded = guard_variable(environment, "LD_PRELOAD");
  size_t names = sizeof "OOMDOC_SHADOW= OOMDOC_WRITABLE= OOMDOC_GATE= LD_PRELOAD=:";
  size_t settings = strlen(guard_shadow()) + strlen(guard_writable()) + strlen(guard_gate());
  return names + settings + strlen(library) + strlen(preloaded ?: "");
}

/* Fills `entries` with the guard's variables that `environment` lacks, and returns how many. */
static size_t missing_variables(char *const *environment, char **entries, char *text) {
  size_t count = 0;
  if (lacks_shadow(environment)) {
    text = stpcpy(stpcpy(entries[count++] = text, "OOMDOC_SHADOW="), guard_shadow()) + 1;
    text = stpcpy(stpcpy(entries[count++] = text, "OOMDOC_WRITABLE="), guard_writable()) + 1;
    text = stpcpy(stpcpy(entries[count++] = text, "OOMDOC_GATE="), guard_gate()) + 1;
  }
  if (lacks_library(environment)) {
    const char *others = guard_variable(environment, "LD_PRELOAD");
    text = stpcpy(stpcpy(entries[count++] = text, "LD_PRELOAD="), library);
    if (others) strcpy(stpcpy(text, ":"), others);
  }
  return count;
}

static char *const *with_guard(char *const *environment, char **entries, char *text) {
  if (!would_escape(environment)) return environment;
  size_t added = missing_variables(environment, entries, text), count = added;
  for (; environment && *environment; environment++) {
    bool replaced = false;
    for (size_t i = 0; i < added; i++) replaced |= !strncmp(*environment, entries[i], strcspn(entries[i], "=") + 1);
    if (!replaced) entries[count++] = *environment;
  }
  entries[count] = NULL;
  return entries;
}

/* The program to start in place of `path`, or NULL with errno set. A name that PATH is to be searched for stays. */
static const char *program_for(const char *path, bool searches, char *buffer) {
  searches = searches && !strchr(path, '/');
  if (!searches && !(path = guard_reading(AT_FDCWD, path, 0, buffer))) return NULL;
  if (!searches && KERNEL(faccessat, AT_FDCWD, path, X_OK)) return path; /* it will fail by itself */
  const char *folders = searches ? guard_variable(environ, "PATH") ?: "/bin:/usr/bin" : "";
  return with_errno(guard_ask_to_start(path, folders)) ? NULL : path;
}

/* Evaluates `call` with the guard in `environment`, and `path` replaced by the program to start. */
#define STARTING(searches, call, failure)                                                                              \
  ({                                                                                                                   \
    char buffer[PATH_MAX], text[text_bytes(environment)], *entries[count_of(environment) + VARIABLES + 1];             \
    environment = with_guard(environment, entries, text);                                                              \
    path = program_for(path, searches, buffer);                                                                        \
    path ? (call) : (failure);                                                                                         \
  })

static int execute(const char *path, char *const *arguments, char *const *environment) {
  return STARTING(false, with_errno(KERNEL(execve, path, arguments, environment)), -1);
}

static int search_and_execute(const char *path, char *const *arguments, char *const *environment) {
  return STARTING(true, NEXT(execvpe)(path, arguments, environment), -1);
}

static int spawn(bool searches, pid_t *child, const char *path, const posix_spawn_file_actions_t *actions,
                 const posix_spawnattr_t *options, char *const *arguments, char *const *environment) {
  __typeof__(&posix_spawn) start = searches ? NEXT(posix_spawnp) : NEXT(posix_spawn);
  return STARTING(searches, start(child, path, actions, options, arguments, environment), errno);
}

int execve(const char *path, char *const arguments[], char *const environment[]) {
  return execute(path, arguments, environment);
}
int execvpe(const char *path, char *const arguments[], char *const environment[]) {
  return search_and_execute(path, arguments, environment);
}
int execv(const char *path, char *const arguments[]) { return execute(path, arguments, environ); }
int execvp(const char *path, char *const arguments[]) { return search_and_execute(path, arguments, environ); }

#define DEFINE_EXEC_WITH_LIST(name, start, environment)                                                                \
  int name(const char *path, const char *first, ...) {                                                                 \
    va_list rest;                                                                                                      \
    size_t count = 1;                                                                                                  \
    va_start(rest, first);                                                                                             \
    while (va_arg(rest, char *)) count++;                                                                              \
    va_end(rest);                                                                                                      \
    char *arguments[count + 1];                                                                                        \
    arguments[0] = (char *)first;                                                                                      \
    va_start(rest, first);                                                                                             \
    for (size_t i = 1; i <= count; i++) arguments[i] = va_arg(rest, char *);                                           \
    char *const *chosen = environment;                                                                                 \
    va_end(rest);                                                                                                      \
    return start(path, arguments, chosen);                                                                             \
  }
DEFINE_EXEC_WITH_LIST(execl, execute, environ)
DEFINE_EXEC_WITH_LIST(execlp, search_and_execute, environ)
DEFINE_EXEC_WITH_LIST(execle, execute, va_arg(rest, char **))

int posix_spawn(pid_t *child, const char *path, const posix_spawn_file_actions_t *actions,
                const posix_spawnattr_t *options, char *const arguments[], char *const environment[]) {
  return spawn(false, child, path, actions, options, arguments, environment);
}

int posix_spawnp(pid_t *child, const char *path, const posix_spawn_file_actions_t *actions,
                 const posix_spawnattr_t *options, char *const arguments[], char *const environment[]) {
  return spawn(true, child, path, actions, options, arguments, environment);
}

/* libc opens this file itself in the child, past the guard. */
int posix_spawn_file_actions_addopen(posix_spawn_file_actions_t *actions, int descriptor, const char *path, int flags,
                                     mode_t mode) {
  char buffer[PATH_MAX];
  path = guard_opening(AT_FDCWD, path, flags, buffer);
  return path ? NEXT(posix_spawn_file_actions_addopen)(actions, descriptor, path, flags, mode) : errno;
}

/* system and popen take no environment, so the process's own is repaired. It keeps the text for good. */
static void restore_own_environment(void) {
  char *entries[VARIABLES], *text = would_escape(environ) ? malloc(text_bytes(environ)) : NULL;
  for (size_t count = text ? missing_variables(environ, entries, text) : 0; count;) putenv(entries[--count]);
}

int system(const char *command) {
  restore_own_environment();
  return NEXT(system)(command);
}

FILE *popen(const char *command, const char *mode) {
  restore_own_environment();
  return NEXT(popen)(command, mode);
}
