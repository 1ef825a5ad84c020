// The GEMM epilogue: stores activate(alpha * sum + beta * (bias + residual)), computed in fp32.
// The including file's push constants must have bias, residual, target, alpha and beta.
#include "include/activation.glsl"

layout(constant_id = 80) const int TYPE = FLOAT32;
layout(constant_id = 81) const int BIAS = 0;  // 0 for none, BIAS_BY_COLUMN or BIAS_BY_ROW
layout(constant_id = 82) const bool RESIDUAL = false;  // a tensor in the result's memory order
layout(constant_id = 83) const int OUT_VECTOR = 1;  // elements per store: 1, 2 or 4
layout(constant_id = 84) const bool PARTIAL = false;  // k is split, and gemm_reduce.comp adds the partial sums
// The elements skipped after each row, if the result or the residual is a slice of the columns of a wider tensor.
layout(constant_id = 86) const int OUT_GAP = 0;
layout(constant_id = 87) const int RESIDUAL_GAP = 0;

const int BIAS_BY_COLUMN = 1, BIAS_BY_ROW = 2;
const int SIZE = SIZE_OF(TYPE);

// Loads the bias for OUT_VECTOR adjacent results, starting at element `index`.
uvec4 load_bias(int index) {
  if (BIAS == 0) return uvec4(0);
  return load(advance(Address(bias), index, SIZE), BIAS == BIAS_BY_ROW ? SIZE : OUT_VECTOR * SIZE);
}

// A long sequence of fp32 additions drifts. With CHAINED, a sum is added in shorter chains, and the fp32 target holds
// the total so far. The target is then read as well as written, so it needs references that are not `restrict`.
layout(constant_id = 85) const bool CHAINED = false;
bool chains_before = false, chains_after = false;
layout(buffer_reference, buffer_reference_align = 4) buffer Kept { float sum; };
layout(buffer_reference, buffer_reference_align = 16) buffer Kept4 { vec4 sums; };

// Stores OUT_VECTOR fp32 values through those references.
void keep(Address at, vec4 sums) {
  if (OUT_VECTOR == 4) Kept4(at).sums = sums;
  else UNROLLED(i, OUT_VECTOR) Kept(advance(at, i, 4)).sum = sums[i];
}

// Applies the epilogue to OUT_VECTOR adjacent sums, and stores them if `wanted`. `at` is their index in a dense result,
// and `row` counts the rows before theirs, in all batches. Both must be valid even if the sums are not wanted.
void store_results(int at, int row, bool wanted, vec4 sums, uvec4 biases) {
  Address from = advance(Address(residual), at + row * RESIDUAL_GAP, SIZE);
  uvec4 residuals = RESIDUAL ? load(from, OUT_VECTOR * SIZE) : uvec4(0);
  UNROLLED(i, OUT_VECTOR) {
    float x = alpha * sums[i];
    if (BIAS != 0) x += beta * unpack(biases, BIAS == BIAS_BY_ROW ? 0 : i, TYPE);
    if (RESIDUAL) x += beta * unpack(residuals, i, TYPE);
    sums[i] = activate(x);
  }
  Address to = advance(Address(target), at + row * OUT_GAP, SIZE);
  if (wanted && CHAINED) keep(to, sums);
  else if (wanted) store(to, OUT_VECTOR * SIZE, pack(sums, vec4(0), TYPE));
}

// As `store_results`, but stores raw sums if more chains follow or k is split. With a split, the target is several
// dense tensors of `total` elements, and the sums go to number `part`.
void store_sums(int at, int row, bool wanted, vec4 sums, uvec4 biases, int part, int total) {
  Address raw = advance(Address(target), PARTIAL ? part * total + at : at + row * OUT_GAP, 4);
  if (CHAINED && chains_before && wanted) {
    if (OUT_VECTOR == 4) sums += Kept4(raw).sums;
    else UNROLLED(i, OUT_VECTOR) sums[i] += Kept(advance(raw, i, 4)).sum;
  }
  if (!PARTIAL && !(CHAINED && chains_after)) store_results(at, row, wanted, sums, biases);
  else if (wanted) keep(raw, sums);
}
