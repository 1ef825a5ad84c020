// A single row times up to three matrices, which may be quantized and which each lie where they are. The result has their
// columns side by side or, with GATED, is the epilogue of the first times the second. teams.glsl computes the sums.
// With a GAIN_TYPE the row first passes through an RMS norm, whose factor is applied to the totals.
#version 460
#include "include/common.glsl"
#include "pointwise/epilogue.glsl"

layout(constant_id = 1) const int TYPE = FLOAT32;  // of the row and the biases
layout(constant_id = 2) const int COLUMNS = 4;  // a power of two from 2; also the loads of weights in flight
layout(constant_id = 3) const int LANES = 32;  // a multiple of 32
layout(constant_id = 4) const int LOADED = 8;  // weights per load
layout(constant_id = 5) const bool QUANTIZED = false;
layout(constant_id = 6) const bool BIASED = false;
layout(constant_id = 7) const bool GATED = false;
layout(constant_id = 8) const int GAIN_TYPE = 0;  // 0 for no norm
layout(constant_id = 9) const uint EPS = 0u;  // as the bits of an fp32
layout(constant_id = 10) const int ROWS = 1;  // always
// The result's columns, and those at which the second and the third matrix begin. As push constants they would leave too
// little room for an epilogue, and with GATED no part of that can run in a later launch.
layout(constant_id = 11) const int WIDTH = 2;
layout(constant_id = 12) const int START_1 = 1;
layout(constant_id = 13) const int START_2 = 2;

layout(push_constant) uniform Arguments {
  Source a, gain, b, b1, b2, scales, scales1, scales2, bias, bias1, bias2;
  Target target;
  int k;
};

const int SIZE = SIZE_OF(TYPE);
const int RESULTS = GATED ? COLUMNS / 2 : COLUMNS;  // of a team. The sums of the first matrix come first
#include "gemm/teams.glsl"

// Returns the matrix of a team's sum `j`, and its row there. Results past the end repeat the last.
ivec2 source_of(uint first, int j) {
  int column = int(min(first + uint(j) % RESULTS, uint(WIDTH - 1)));
  if (GATED) return ivec2(j / RESULTS, column);
  return column < START_1 ? ivec2(0, column) : column < START_2 ? ivec2(1, column - START_1) : ivec2(2, column - START_2);
}

#define OF_MATRIX(name, which) ((which) == 0 ? Address(name) : (which) == 1 ? Address(name##1) : Address(name##2))

float bias_of(uint first, int j) {
  ivec2 at = source_of(first, j);
  return BIASED ? unpack(load(advance(OF_MATRIX(bias, at.x), at.y, SIZE), SIZE), 0, TYPE) : 0.0;
}

float norm_factor() {
  if (GAIN_TYPE == 0) return 1.0;
  float variance = total_of(SUMS - 1) / float(k) + uintBitsToFloat(EPS);
  return keep_nan(variance, inversesqrt(variance));
}

void main() {
  uint self = gl_LocalInvocationID.x, lane = self % LANES;
  uint first = (group_index() * (THREADS / LANES) + self / LANES) * RESULTS;
  input_rows[0] = Address(a);
  gain_row = Address(gain);
  UNROLLED(j, COLUMNS) {
    ivec2 at = source_of(first, j);
    int pitch = QUANTIZED ? byte_of(uint(k - 1)) + 1 : k;
    weight_rows[j] = advance(OF_MATRIX(b, at.x), at.y * pitch, QUANTIZED ? 1 : SIZE);
    scale_rows[j] = advance(OF_MATRIX(scales, at.x), first_group(uint(at.y)), SCALE_BYTES);
  }
  int own = int(lane % RESULTS);
  vec2 biases = vec2(bias_of(first, own), GATED ? bias_of(first, own + RESULTS) : 0.0);
  multiply(lane * LOADED, LANES * LOADED);
  if (lane >= RESULTS || first + lane >= uint(WIDTH)) return;
  int column = int(first + lane);
  float factor = norm_factor();
  float result = epilogue(vec4(total_of(own) * factor + biases.x), preload(column), column, 0, column).x;
  if (GATED) result *= total_of(own + RESULTS) * factor + biases.y;
  store(advance(Address(target), column, OUT_SIZE), OUT_SIZE, pack(vec4(result, 0, 0, 0), vec4(0), OUT_TYPE));
}
