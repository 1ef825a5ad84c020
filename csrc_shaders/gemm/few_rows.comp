// A few rows times a matrix, which may be quantized: result[m, n] = sum over k of A[m, k] * B[n, k]. teams.glsl computes
// the sums. More rows than ROWS go to the next workgroup, which finds the weights in the cache.
#version 460
#include "include/common.glsl"

layout(constant_id = 1) const int ROWS = 1;
layout(constant_id = 2) const int COLUMNS = 4;  // also the loads of B in flight
layout(constant_id = 3) const int LANES = 32;  // a multiple of 32, which is the most that ROWS * COLUMNS may be
layout(constant_id = 4) const int LOADED = 8;  // weights per load of B
layout(constant_id = 5) const bool QUANTIZED = true;  // if false, B has A's type

layout(push_constant) uniform Arguments {
  Source a, b, scales;
  Target target;
  Divisor row_blocks;  // m / ROWS, rounded up
  int m, n, k, splits, a_pitch, b_pitch;
};

const int GAIN_TYPE = 0;
#include "gemm/epilogue.glsl"
#include "gemm/teams.glsl"

// Rows and columns past the end repeat the last.
void main() {
  uint self = gl_LocalInvocationID.x, lane = self % LANES, rest = group_index();
  int part = PARTIAL ? split(rest, splits) : 0;
  uint first_row = uint(split(rest, row_blocks)) * ROWS;
  uint first_column = (rest * (THREADS / LANES) + self / LANES) * COLUMNS;
  UNROLLED(i, ROWS) input_rows[i] = advance(Address(a), int(min(first_row + i, uint(m - 1))) * a_pitch, SIZE);
  UNROLLED(j, COLUMNS) {
    uint column = min(first_column + j, uint(n - 1));
    weight_rows[j] = advance(Address(b), int(column) * b_pitch, QUANTIZED ? 1 : SIZE);
    scale_rows[j] = advance(Address(scales), first_group(column), SCALE_BYTES);
  }

  uvec2 own = uvec2(first_row + lane / COLUMNS, first_column + lane % COLUMNS);
  ivec2 at = ivec2(min(own, uvec2(m - 1, n - 1)));
  Place place = Place(at.x * n + at.y, at.x, at.y, lane < SUMS && own == uvec2(at));
  Preloaded preloaded = preload(place.column);
  uvec4 ahead = operand_at(place);

  multiply((part * LANES + lane) * LOADED, (PARTIAL ? splits : 1) * LANES * LOADED);
  if (place.wanted) store_sums(place, vec4(total_of(lane)), preloaded, ahead, part, m * n);
}
