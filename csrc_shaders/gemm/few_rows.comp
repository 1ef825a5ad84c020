// A few rows times a matrix, which may be quantized: result[m, n] = sum over k of A[m, k] * B[n, k]. Both have stride 1
// along k. This is memory-bound, so B goes straight to registers, where each weight serves ROWS rows.
// A team of LANES invocations shares ROWS x COLUMNS sums, and its lanes take turns along k. More rows than ROWS go to
// the next workgroup, which finds the weights in the cache.
#version 460
#include "include/common.glsl"

layout(constant_id = 1) const int ROWS = 1;
layout(constant_id = 2) const int COLUMNS = 4;  // also the loads of B in flight
layout(constant_id = 3) const int LANES = 32;  // a multiple of ROWS * COLUMNS
layout(constant_id = 4) const int LOADED = 8;  // weights per load of B
layout(constant_id = 5) const bool QUANTIZED = true;  // if false, B has A's type

layout(push_constant) uniform Arguments {
  Source a, b, scales;
  Target target;
  Divisor row_blocks;  // m / ROWS, rounded up
  int m, n, k, splits, a_pitch, b_pitch;
};

#include "gemm/epilogue.glsl"
#include "gemm/quantized.glsl"

const int PIECE = LOADED * SIZE > 16 ? 16 / SIZE : LOADED;  // elements per load of A
const int SUMS = ROWS * COLUMNS, PITCH = SUMS | 1;  // odd, to avoid bank conflicts
shared float parts[THREADS * PITCH];
float sums[SUMS];

// Adds the terms of LOADED elements from k = `depth`. Rows and columns past the end repeat the last.
void accumulate(uint first_row, uint first_column, uint depth) {
  uvec4 weights[COLUMNS], groups[COLUMNS];
  UNROLLED(j, COLUMNS) {
    uint column = min(first_column + j, uint(n - 1));
    Address row = advance(Address(b), int(column) * b_pitch, QUANTIZED ? 1 : SIZE);
    if (QUANTIZED) {
      weights[j] = load_weights(advance(row, byte_of(depth), 1), depth, LOADED);
      groups[j] = load(scale_address(first_group(column), depth), SCALE_BYTES);
    } else weights[j] = load(advance(row, int(depth), SIZE), LOADED * SIZE);
  }
  UNROLLED(piece, LOADED / PIECE) {
    uvec4 inputs[ROWS];
    UNROLLED(i, ROWS) {
      Address at = advance(Address(a), int(min(first_row + i, uint(m - 1))) * a_pitch + int(depth), SIZE);
      inputs[i] = load(advance(at, piece * PIECE, SIZE), PIECE * SIZE);
    }
    UNROLLED(v, PIECE) UNROLLED(j, COLUMNS) {
      float weight = QUANTIZED ? dequantized(weights[j], piece * PIECE + v, groups[j]) : unpack(weights[j], v, TYPE);
      UNROLLED(i, ROWS) sums[i * COLUMNS + j] += unpack(inputs[i], v, TYPE) * weight;
    }
  }
}

// Adds a team's sums. Lane `s` gets the total of sum `s`, and lanes from SUMS on get nothing of use.
// First each block of SUMS lanes adds its own, one sum to a lane, and writes where only that lane has read.
float team_total(uint self) {
  UNROLLED(s, SUMS) parts[self * PITCH + s] = sums[s];
  barrier();
  uint own = self / SUMS * (SUMS * PITCH) + self % SUMS;
  float total = 0.0;
  UNROLLED(i, SUMS) total += parts[own + i * PITCH];
  if (LANES > SUMS) {
    parts[own] = total;
    barrier();
    if (self % LANES < SUMS) UNROLLED(block, LANES / SUMS - 1) total += parts[own + (block + 1) * SUMS * PITCH];
  }
  return total;
}

void main() {
  uint self = gl_LocalInvocationID.x, lane = self % LANES, rest = group_index();
  int part = PARTIAL ? split(rest, splits) : 0;
  uint first_row = uint(split(rest, row_blocks)) * ROWS, first_column = (rest * (THREADS / LANES) + self / LANES) * COLUMNS;

  uvec2 own = uvec2(first_row + lane % SUMS / COLUMNS, first_column + lane % COLUMNS);
  ivec2 at = ivec2(min(own, uvec2(m - 1, n - 1)));
  Place place = Place(at.x * n + at.y, at.x, at.y, lane < SUMS && own == uvec2(at));
  Preloaded preloaded = preload(place.column);
  uvec4 ahead = operand_at(place);

  UNROLLED(s, SUMS) sums[s] = 0.0;
  uint step = (PARTIAL ? splits : 1) * LANES * LOADED;
  [[dont_unroll]] for (uint depth = (part * LANES + lane) * LOADED; depth < uint(k); depth += step)
    accumulate(first_row, first_column, depth);
  float total = team_total(self);
  if (place.wanted) store_sums(place, vec4(total), preloaded, ahead, part, m * n);
}
