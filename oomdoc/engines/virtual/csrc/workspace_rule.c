/* A convolution's workspace by rule of thumb, for where cuDNN's heuristics cannot be asked. */
#include "convolution.h"

enum { FLOAT = 0, DOUBLE = 1 }; /* cudnnDataType_t */
enum { FEW_CHANNELS = 4, NATIVE_GROUP_CHANNELS = 32 };

/* Transposed for the tensor cores, which also pads the channels. */
static size_t transposed_bytes(const struct tensor *tensor) {
  size_t bytes = cudnn_element_bytes(tensor->type);
  for (int axis = 0; axis < tensor->rank; axis++)
    bytes *= axis == 1 ? (tensor->sides[axis] + FEW_CHANNELS - 1) / FEW_CHANNELS * FEW_CHANNELS : tensor->sides[axis];
  return bytes;
}

/* Tensor-core kernels want channels last, so cuDNN transposes the tensors into the workspace. The exceptions follow
 * cuDNN's own heuristics and real traces: benchmarks/real_gpus/README.md gives the evidence. */
size_t workspace_bytes_by_rule(const struct convolution *convolution) {
  const struct tensor *x = &convolution->x, *w = &convolution->w, *y = &convolution->y;
  int is_float = x->type == FLOAT, is_grouped = w->sides[1] < x->sides[1], is_first_layer = x->sides[1] <= FEW_CHANNELS;
  int is_depthwise = is_grouped && w->sides[1] == 1, is_strided = 0, is_pointwise = 1;
  for (int axis = 2; axis < w->rank; axis++) {
    is_strided |= convolution->window.strides[axis - 2] > 1;
    is_pointwise &= w->sides[axis] == 1;
  }
  int is_channels_last = y->strides[1] == 1 && x->strides[1] == 1;
  int has_tensor_cores = x->type != DOUBLE && compute_capability() >= (is_float ? 80 : 70);

  if (!has_tensor_cores || is_depthwise) return 0;
  if (is_channels_last && !(is_grouped && w->sides[1] > NATIVE_GROUP_CHANNELS)) return 0;
  if (is_float && !is_strided && (is_pointwise || is_first_layer)) return 0;
  int writes_in_place = is_float && convolution->direction == FORWARD_CONVOLUTION && !is_grouped && !is_first_layer;
  size_t bytes = transposed_bytes(x) + transposed_bytes(w) + (writes_in_place ? 0 : transposed_bytes(y));
  if (is_grouped && convolution->direction == FILTER_CONVOLUTION) /* partial sums of the weight's gradient */
    bytes += transposed_bytes(w) / cudnn_element_bytes(w->type) * sizeof(float);
  return bytes;
}
