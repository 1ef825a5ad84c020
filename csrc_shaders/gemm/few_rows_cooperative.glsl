// few_rows.comp on cooperative matrices of a known layout, for the 16-bit type ELEMENT with fp32 sums. Both factors go
// from memory straight into fragments, since through shared memory they take a third longer. The weights are the
// left operand, so the sums are transposed. A workgroup computes ROWS x COLUMNS, and its subgroups take turns along k.
//
// The ROW_LANES lanes that share a row of weights each load LOADED adjacent ones, and give LANE_COLUMNS of them to each
// fragment. That permutes k, which does no harm since the rows of A are loaded in the same order.
#include "include/fragment_types.glsl"
#include "include/common.glsl"

layout(constant_id = 1) const int SUBGROUP = 32;
layout(constant_id = 2) const int FRAGMENT_M = 16;
layout(constant_id = 3) const int FRAGMENT_N = 16;
#define FRAGMENT_K FRAGMENT_N
layout(constant_id = 4) const int ROWS = 16;  // at most FRAGMENT_N
layout(constant_id = 5) const int DOWN = 1;  // fragments of weights
layout(constant_id = 6) const int LOADS = 2;  // of each row of weights in a step
layout(constant_id = 7) const int LOADED = 8;  // weights per load, a multiple of 8 that divides k
layout(constant_id = 8) const bool QUANTIZED = false;  // if false, B has A's type

layout(push_constant) uniform Arguments {
  Source a, b, scales, zeros;
  Target target;
  Divisor row_blocks;  // m / ROWS, rounded up
  int m, n, k, splits, a_pitch, b_pitch;
};

#include "include/fragment_layout.glsl"
#include "gemm/epilogue.glsl"
#include "gemm/quantized.glsl"

const int COLUMNS = DOWN * FRAGMENT_M, SUBGROUPS = THREADS / SUBGROUP, STEP = LOADS * ROW_LANES * LOADED;
const int A_ROWS = (ROWS * ROW_LANES + SUBGROUP - 1) / SUBGROUP, B_ROWS = DOWN * LANE_ROWS;  // that a lane loads
const int USES = 8 / LANE_COLUMNS;  // the fragments that a chunk of eight elements is spread over
const int PITCH = COLUMNS + 4;  // of a subgroup's sums, to avoid bank conflicts

shared float parts[SUBGROUPS * FRAGMENT_N * PITCH];
Sums sums[DOWN];
int a_starts[A_ROWS], b_starts[B_ROWS], b_groups[B_ROWS];

// Loads past k read `zeros`, and a scale of zero makes their weights zero.
uvec4 load_within(uint depth, Address at, int bytes) { return load(depth < uint(k) ? at : Address(zeros), bytes); }

// Multiplies a chunk of each of this lane's rows of weights by the same chunk of each of its rows of A.
void multiply(uvec4 weights[B_ROWS], uvec4 inputs[A_ROWS]) {
  UNROLLED(i, USES * DOWN) {
    Left left;
    Right right;
    UNROLLED(e, LENGTH) {
      int row = e / LANE_COLUMNS, at = i / DOWN * LANE_COLUMNS + e % LANE_COLUMNS;
      left[e] = ELEMENT_OF(weights[i % DOWN * LANE_ROWS + row][at / 2 & 3], at & 1);
      right[e] = ELEMENT_OF(row < A_ROWS ? inputs[row % A_ROWS][at / 2 & 3] : 0u, at & 1);
    }
    sums[i % DOWN] = coopMatMulAdd(left, right, sums[i % DOWN]);
  }
}

// Adds the terms of a step, in which this lane starts at k = `first`.
void accumulate(uint first) {
  uvec4 loaded[LOADS * B_ROWS], groups[LOADS * B_ROWS];
  UNROLLED(i, LOADS * B_ROWS) {
    uint depth = first + i / B_ROWS * ROW_LANES * LOADED;
    int offset = b_starts[i % B_ROWS] + (QUANTIZED ? byte_of(depth) : int(depth));
    loaded[i] = load_within(depth, advance(Address(b), offset, QUANTIZED ? 1 : SIZE), QUANTIZED ? LOADED * BITS / 8 : 16);
    if (QUANTIZED) groups[i] = load_within(depth, scale_address(b_groups[i % B_ROWS], depth), SCALE_BYTES);
  }
  UNROLLED(chunk, LOADS * LOADED / 8) {
    int turn = chunk / (LOADED / 8), within = chunk % (LOADED / 8);
    uvec4 weights[B_ROWS], inputs[A_ROWS];
    uint depth = first + turn * ROW_LANES * LOADED;
    UNROLLED(i, A_ROWS)
      inputs[i] = load_within(depth, advance(Address(a), a_starts[i] + int(depth) + 8 * within, SIZE), 16);
    UNROLLED(j, B_ROWS) {
      int i = turn * B_ROWS + j;
      weights[j] = QUANTIZED ? dequantized_chunk(loaded[i], within, groups[i], 8, TYPE) : loaded[i];
    }
    multiply(weights, inputs);
  }
}

// Rows and columns past the end repeat the last.
void main() {
  uint self = gl_SubgroupID * SUBGROUP + gl_SubgroupInvocationID, rest = group_index();
  int part = PARTIAL ? split(rest, splits) : 0;
  uint first_row = uint(split(rest, row_blocks)) * ROWS, first_column = rest * COLUMNS;
  UNROLLED(i, A_ROWS) a_starts[i] = int(min(first_row + lane_row(i), uint(m - 1))) * a_pitch;
  UNROLLED(j, B_ROWS) {
    uint column = min(first_column + j / LANE_ROWS * FRAGMENT_M + lane_row(j % LANE_ROWS), uint(n - 1));
    b_starts[j] = int(column) * b_pitch;
    b_groups[j] = first_group(column);
  }
  UNROLLED(j, DOWN) sums[j] = Sums(0.0);
  uint stride = (PARTIAL ? splits : 1) * SUBGROUPS * STEP;
  [[dont_unroll]] for (uint first = part * SUBGROUPS * STEP; first < uint(k); first += stride)
    accumulate(first + gl_SubgroupID * STEP + gl_SubgroupInvocationID % ROW_LANES * LOADED);

  UNROLLED(e, DOWN * LENGTH) {
    int row = lane_column(e % LANE_COLUMNS), column = e / LENGTH * FRAGMENT_M + lane_row(e % LENGTH / LANE_COLUMNS);
    parts[(gl_SubgroupID * FRAGMENT_N + row) * PITCH + column] = sums[e / LENGTH][e % LENGTH];
  }
  barrier();
  UNROLLED(i, (ROWS * COLUMNS + THREADS - 1) / THREADS) {
    uvec2 own = uvec2((self + i * THREADS) / COLUMNS, (self + i * THREADS) % COLUMNS);
    uint row = first_row + own.x, column = first_column + own.y;
    if (own.x >= ROWS || row >= uint(m) || column >= uint(n)) continue;
    Place place = Place(int(row * n + column), int(row), int(column), true);
    float total = 0.0;
    UNROLLED(other, SUBGROUPS) total += parts[(other * FRAGMENT_N + own.x) * PITCH + own.y];
    store_sums(place, vec4(total), preload(place.column), operand_at(place), part, m * n);
  }
}
