// What happens to a finished sum: activate(alpha * sum + beta * (bias + residual)), in fp32.
// The includer's push constants have bias, residual, target, alpha and beta.
#include "include/activation.glsl"

layout(constant_id = 80) const int TYPE = FLOAT32;
layout(constant_id = 81) const int BIAS = 0;
layout(constant_id = 82) const bool RESIDUAL = false;  // a tensor laid out like the result
layout(constant_id = 83) const int OUT_VECTOR = 1;  // elements a store: 1, 2 or 4
layout(constant_id = 84) const bool PARTIAL = false;  // k is split into parts, whose fp32 sums gemm_reduce.comp adds

const int BIAS_BY_COLUMN = 1, BIAS_BY_ROW = 2;
const int SIZE = SIZE_OF(TYPE);

// The bias of OUT_VECTOR adjacent results, from element `index` on.
uvec4 load_bias(int index) {
  return BIAS == 0 ? uvec4(0) : load(advance(Address(bias), index, SIZE), BIAS == BIAS_BY_ROW ? SIZE : OUT_VECTOR * SIZE);
}

// Finishes OUT_VECTOR adjacent results. `at` is a valid position even where nothing is `wanted`.
void store_results(int at, bool wanted, vec4 sums, uvec4 biases) {
  uvec4 residuals = RESIDUAL ? load(advance(Address(residual), at, SIZE), OUT_VECTOR * SIZE) : uvec4(0);
  UNROLLED(i, OUT_VECTOR) {
    float x = alpha * sums[i];
    if (BIAS != 0) x += beta * unpack(biases, BIAS == BIAS_BY_ROW ? 0 : i, TYPE);
    if (RESIDUAL) x += beta * unpack(residuals, i, TYPE);
    sums[i] = activate(x);
  }
  if (wanted) store(advance(Address(target), at, SIZE), OUT_VECTOR * SIZE, pack(sums, vec4(0), TYPE));
}

// The same, unless k is split: then the raw sums go to number `part` of several tensors of `total` elements.
void store_sums(int at, bool wanted, vec4 sums, uvec4 biases, int part, int total) {
  if (!PARTIAL) store_results(at, wanted, sums, biases);
  else if (wanted) store(advance(Address(target), part * total + at, 4), OUT_VECTOR * 4, floatBitsToUint(sums));
}
