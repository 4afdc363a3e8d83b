/* cuDNN's backend API, as far as convolutions and attention need it. It lists engines, the last of which needs no
 * workspace. As on a real card, torch filters them by their notes, and takes the first whose workspace fits. */
#include "convolution.h"

enum { TYPE_INT64 = 3, TYPE_DESCRIPTOR = 15 };
enum { /* cudnnBackendAttributeName_t */
  DILATIONS = 102, FILTER_STRIDES = 103, PADDINGS = 105,
  HEURISTIC_MODE = 200, HEURISTIC_GRAPH = 201, HEURISTIC_RESULTS = 202,
  CONFIG_ENGINE = 300, CONFIG_WORKSPACE = 303, CONFIG_SHARED_MEMORY = 304, PLAN_CONFIG = 401, PLAN_WORKSPACE = 402,
  FORWARD_W = 703, FORWARD_X = 704, FORWARD_Y = 705,
  DATA_W = 709, DATA_X = 710, DATA_Y = 711,
  FILTER_W = 715, FILTER_X = 716, FILTER_Y = 717,
  GRAPH_OPERATIONS = 801, GRAPH_ENGINE_COUNT = 802,
  TENSOR_ALIGNMENT = 900, TENSOR_TYPE = 901, TENSOR_SIDES = 902, TENSOR_STRIDES = 903,
  ENGINE_GRAPH = 1300, ENGINE_INDEX = 1301, ENGINE_NUMERICAL_NOTES = 1303,
};
enum { FALLBACK_MODE = 2 }; /* cudnnBackendHeurMode_t */
enum { LEAST_ENGINE_COUNT = 2, NOTE_KINDS = 32 };

/* Every kind of descriptor. Each takes a copy of what it is built from, so none refers to another. */
struct descriptor {
  struct tensor tensor;
  struct convolution convolution;
  int mode;               /* of the heuristics */
  struct engines engines; /* which they list */
  int64_t engine_index;   /* of the one that a configuration or a plan stands for */
};

/* On older cards the heuristics ask for gigabytes in float32, which no real run has confirmed. */
enum { FIRST_CHECKED_CAPABILITY = 80 };

int oomdoc_has_convolved; /* read by runtime.py */

/* The least workspace of the plans that this thread has made for its latest convolution. */
static __thread int64_t least_planned_bytes;

/* torch asks for a fallback list only once it has had no luck with the usual one, or for cudnn.benchmark. So the usual
 * list here is the first choice alone, which cuDNN gives ten times as fast as all of its engines. */
static struct engines engines_for(const struct convolution *convolution, int mode) {
  const struct engine fast = {.notes = USES_TENSOR_CORES}, plain = {0}; /* with TF32 off, torch skips the fast one */
  if (!convolution->x.rank || !setting("OOMDOC_CARD_WORKSPACES", 1))    /* attention, or an unlimited card */
    return (struct engines){LEAST_ENGINE_COUNT, {fast, plain}};

  struct engines engines = {0};
  if (compute_capability() >= FIRST_CHECKED_CAPABILITY)
    engines = engines_by_heuristics(convolution, mode == FALLBACK_MODE);
  if (mode == FALLBACK_MODE) {
    engines.best_first[engines.count++] = plain;
  } else if (!engines.count) {
    engines.best_first[engines.count++] = (struct engine){workspace_bytes_by_rule(convolution), fast.notes};
  }
  return engines;
}

/* With cudnn.benchmark torch plans every engine, and holds the largest workspace that fits while it times them. Here
 * they all tie and the first wins. No later plan asks for more than an earlier one, so the timing adds to no peak. */
static void limit_to_earlier_plans(struct engine *planned) {
  if (planned->workspace_bytes > least_planned_bytes) planned->workspace_bytes = least_planned_bytes;
  least_planned_bytes = planned->workspace_bytes;
}

static struct engine *engine_of(struct descriptor *self) {
  return &self->engines.best_first[(uint64_t)self->engine_index % MAX_ENGINES];
}

int cudnnBackendCreateDescriptor(int type, struct descriptor **out) { return !(*out = calloc(1, sizeof **out)); }
int cudnnBackendDestroyDescriptor(struct descriptor *descriptor) { return free(descriptor), SUCCESS; }

int cudnnBackendSetAttribute(struct descriptor *self, int name, int type, int64_t count, const void *values) {
  const struct descriptor *other = type == TYPE_DESCRIPTOR && count ? *(struct descriptor *const *)values : NULL;
  struct convolution *convolution = &self->convolution;
  int rank = count < MAX_RANK ? count : MAX_RANK;
  size_t bytes = rank * sizeof(int64_t);
  switch (name) {
    case TENSOR_TYPE: self->tensor.type = *(const int *)values; break;
    case TENSOR_ALIGNMENT: self->tensor.alignment_bytes = *(const int64_t *)values; break;
    case TENSOR_SIDES: self->tensor.rank = rank, memcpy(self->tensor.sides, values, bytes); break;
    case TENSOR_STRIDES: memcpy(self->tensor.strides, values, bytes); break;
    case DILATIONS: memcpy(convolution->window.dilations, values, bytes); break;
    case FILTER_STRIDES: memcpy(convolution->window.strides, values, bytes); break;
    case PADDINGS: memcpy(convolution->window.paddings, values, bytes); break;
    case FORWARD_CONVOLUTION: case DATA_CONVOLUTION: case FILTER_CONVOLUTION:
      convolution->direction = name, convolution->window = other->convolution.window;
      oomdoc_has_convolved = 1;
      break;
    case FORWARD_X: case DATA_X: case FILTER_X: convolution->x = other->tensor; break;
    case FORWARD_W: case DATA_W: case FILTER_W: convolution->w = other->tensor; break;
    case FORWARD_Y: case DATA_Y: case FILTER_Y: convolution->y = other->tensor; break;
    case GRAPH_OPERATIONS: *convolution = other->convolution, least_planned_bytes = INT64_MAX; break;
    case HEURISTIC_GRAPH: case ENGINE_GRAPH: *convolution = other->convolution; break;
    case HEURISTIC_MODE: self->mode = *(const int *)values; break;
    case ENGINE_INDEX: self->engine_index = *(const int64_t *)values; break;
    case CONFIG_ENGINE: *self = *other; break;
    case PLAN_CONFIG: *self = *other, limit_to_earlier_plans(engine_of(self)); break;
  }
  return SUCCESS;
}

/* Writes as many of the engine's notes as `out` has room for, and returns how many it has. */
static int64_t list_notes(const struct engine *engine, int64_t room, int *out) {
  int64_t found = 0;
  for (int note = 0; note < NOTE_KINDS; note++) {
    if (!(engine->notes >> note & 1)) continue;
    if (found < room) out[found] = note;
    found++;
  }
  return found;
}

static int64_t number_of(struct descriptor *self, int name) {
  switch (name) {
    case PLAN_WORKSPACE: case CONFIG_WORKSPACE: return engine_of(self)->workspace_bytes;
    case ENGINE_INDEX: return self->engine_index;
    case GRAPH_ENGINE_COUNT: return LEAST_ENGINE_COUNT;
    default: return 0;
  }
}

/* With no `room`, the caller only wants the `count`. */
int cudnnBackendGetAttribute(struct descriptor *self, int name, int type, int64_t room, int64_t *count, void *out) {
  struct descriptor **results = out;
  int64_t found = 1;
  if (!out) room = 0;
  if (name == HEURISTIC_RESULTS) {
    if (!self->engines.count) self->engines = engines_for(&self->convolution, self->mode);
    found = self->engines.count;
    for (int64_t index = 0; index < found && index < room; index++) {
      *results[index] = *self;
      results[index]->engine_index = index;
    }
  } else if (name == ENGINE_NUMERICAL_NOTES) {
    found = list_notes(engine_of(self), room, out);
  } else if (name == CONFIG_ENGINE) {
    if (room) *results[0] = *self;
  } else if (type == TYPE_INT64) {
    if (room) *(int64_t *)out = number_of(self, name);
  } else if (name == CONFIG_SHARED_MEMORY) {
    if (room) *(int *)out = 0;
  } else {
    found = 0;
  }
  if (count) *count = room && found > room ? room : found;
  return SUCCESS;
}
