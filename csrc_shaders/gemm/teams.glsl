// Multiplies ROWS rows by COLUMNS rows of weights, which may be quantized. All have stride 1 along k. This is
// memory-bound, so the weights go straight to registers. A team of LANES invocations shares the sums, and its lanes
// take turns along k, LOADED elements at a time.
//
// Unless GAIN_TYPE is 0, there is one row, which is multiplied by `gain_row`, and a last sum adds its squares.
#include "gemm/quantized.glsl"

const int PIECE = LOADED * SIZE > 16 ? 16 / SIZE : LOADED;  // elements per load of a row
const int GAIN_SIZE = GAIN_TYPE == 0 ? 4 : SIZE_OF(GAIN_TYPE), GAINS = PIECE * GAIN_SIZE > 16 ? 4 : PIECE;  // per load
const int SUMS = ROWS * COLUMNS + (GAIN_TYPE == 0 ? 0 : 1), PITCH = SUMS | 1;  // odd, to avoid bank conflicts
const int BLOCK = SUMS <= 8 ? 8 : SUMS <= 16 ? 16 : 32;  // lanes that first add their sums; it divides LANES
// With ROW_SCALES a row of weights has one scale and no minimum, so that scale can multiply the sums.
const bool ROW_SCALES = BITS == 8 ? GROUP_SIZE == 0 : false;

shared float parts[THREADS * PITCH];
float sums[SUMS];
Address input_rows[ROWS], weight_rows[COLUMNS], scale_rows[COLUMNS], gain_row;

// Adds the terms of LOADED elements from k = `depth`.
void accumulate(uint depth) {
  uvec4 weights[COLUMNS], groups[COLUMNS];
  UNROLLED(j, COLUMNS) {
    if (QUANTIZED) {
      weights[j] = load_weights(advance(weight_rows[j], byte_of(depth), 1), depth, LOADED);
      if (!ROW_SCALES) groups[j] = load(advance(scale_rows[j], group_of(depth), SCALE_BYTES), SCALE_BYTES);
    } else weights[j] = load(advance(weight_rows[j], int(depth), SIZE), LOADED * SIZE);
  }
  UNROLLED(piece, LOADED / PIECE) {
    uvec4 inputs[ROWS], gains;
    UNROLLED(i, ROWS)
      inputs[i] = load(advance(advance(input_rows[i], int(depth), SIZE), piece * PIECE, SIZE), PIECE * SIZE);
    UNROLLED(v, PIECE) {
      int at = piece * PIECE + v;
      float values[ROWS];
      UNROLLED(i, ROWS) values[i] = unpack(inputs[i], v, TYPE);
      if (GAIN_TYPE != 0) {
        if (v % GAINS == 0)
          gains = load(advance(advance(gain_row, int(depth), GAIN_SIZE), at, GAIN_SIZE), GAINS * GAIN_SIZE);
        sums[SUMS - 1] += values[0] * values[0];
        values[0] *= unpack(gains, v % GAINS, GAIN_TYPE);
      }
      UNROLLED(j, COLUMNS) {
        float weight;
        if (QUANTIZED) weight = ROW_SCALES ? level_of(weights[j], at) : dequantized(weights[j], at, groups[j]);
        else weight = unpack(weights[j], v, TYPE);
        UNROLLED(i, ROWS) sums[i * COLUMNS + j] += values[i] * weight;
      }
    }
  }
}

// Computes this lane's sums, from k = `first` in steps of `step`, and adds those of each block. The whole workgroup
// must call it. A lane adds one sum of its block, and writes it where only that lane has read.
void multiply(uint first, uint step) {
  UNROLLED(s, SUMS) sums[s] = 0.0;
  float factors[COLUMNS];
  if (QUANTIZED) if (ROW_SCALES)
    UNROLLED(j, COLUMNS) factors[j] = unpack(load(scale_rows[j], SCALE_BYTES), 0, SCALE_TYPE);
  [[dont_unroll]] for (uint depth = first; depth < uint(k); depth += step) accumulate(depth);
  if (QUANTIZED) if (ROW_SCALES) UNROLLED(s, ROWS * COLUMNS) sums[s] *= factors[s % COLUMNS];
  uint self = gl_LocalInvocationID.x, own = self / BLOCK * (BLOCK * PITCH) + self % BLOCK;
  UNROLLED(s, SUMS) parts[self * PITCH + s] = sums[s];
  barrier();
  if (self % BLOCK < SUMS) {
    float total = 0.0;
    UNROLLED(i, BLOCK) total += parts[own + i * PITCH];
    parts[own] = total;
  }
  barrier();
}

// Returns the team's total of sum `s`, after `multiply`.
float total_of(uint s) {
  float total = 0.0;
  UNROLLED(block, LANES / BLOCK) total += parts[(gl_LocalInvocationID.x / LANES * LANES + block * BLOCK) * PITCH + s];
  return total;
}
