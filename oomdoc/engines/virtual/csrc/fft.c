/* cuFFT's workspace. The library gives no size without a card, so this is an estimate. */
#include "device.h"

typedef void *unused; /* any integer or pointer: each takes one slot of a call */

size_t cuda_element_bytes(int type) {
  enum { REAL_32 = 0, REAL_64 = 1, COMPLEX_32 = 4, COMPLEX_64 = 5, COMPLEX_16 = 6 }; /* cudaDataType */
  if (type == COMPLEX_64) return 16;
  return type == REAL_64 || type == COMPLEX_32 ? 8 : type == REAL_32 || type == COMPLEX_16 ? 4 : 2;
}

static int has_large_prime_factor(long long length) {
  for (int factor = 2; factor <= 127; factor++)
    while (length > 1 && length % factor == 0) length /= factor;
  return length > 1;
}

/* Short transforms stay on the chip. An H100 showed that at 256 and 257; where it ends is a judgement. */
enum { LONGEST_ON_CHIP = 1024 };

/* A short transform takes nothing, or a complex copy if it is real and of odd length. A longer one takes one copy of
 * the data, or about four if its length needs Bluestein's algorithm, which pads it. */
int cufftXtMakePlanMany(int plan, int rank, const long long *sides, unused in_sides, unused in_stride,
                        unused in_distance, int in_type, unused out_sides, unused out_stride, unused out_distance,
                        int out_type, long long batch, size_t *bytes) {
  size_t in_bytes = cuda_element_bytes(in_type), out_bytes = cuda_element_bytes(out_type), copies = 1;
  int is_short = 1, is_real_and_odd = in_bytes != out_bytes && sides[rank - 1] % 2;
  *bytes = batch * (in_bytes < out_bytes ? in_bytes : out_bytes);
  for (int axis = 0; axis < rank; axis++) {
    *bytes *= sides[axis];
    if (has_large_prime_factor(sides[axis])) copies = 4;
    is_short &= sides[axis] <= LONGEST_ON_CHIP;
  }
  if (is_short) copies = is_real_and_odd ? 2 : 0;
  return *bytes *= copies, SUCCESS;
}
