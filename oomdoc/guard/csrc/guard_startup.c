/* Keeps oomdoc's start-up folder first on PYTHONPATH, which shell scripts often set anew. It works without a shadow. */
#include "guard.h"

__attribute__((constructor)) static void restore_python_path(void) {
  const char *folder = guard_variable(environ, "OOMDOC_STARTUP");
  if (!folder || !dlsym(RTLD_DEFAULT, "Py_Initialize")) return; /* a shell has a setenv of its own, not yet ready */
  const char *others = guard_variable(environ, "PYTHONPATH") ?: "";
  if (!strncmp(others, folder, strlen(folder))) return;
  char joined[strlen(folder) + strlen(others) + sizeof ":"];
  snprintf(joined, sizeof joined, "%s%s%s", folder, *others ? ":" : "", others);
  setenv("PYTHONPATH", joined, true);
}
