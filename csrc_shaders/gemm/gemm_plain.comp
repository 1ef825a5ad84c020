// GEMM with ordinary fp32 multiplies in registers. Both tiles are in shared memory as (k, row) in fp32. An invocation
// owns OWN_M x OWN_N sums, as 4 x 4 blocks spread over the tile so that neighbours read neighbouring vectors.
#version 460
#include "include/common.glsl"

#define CHUNK_OF(vector) (vector)
#include "gemm/core.glsl"

layout(constant_id = 20) const int OWN_M = 4;
layout(constant_id = 21) const int OWN_N = 4;
layout(constant_id = 22) const int CHAIN = 512;  // terms per chain, if CHAINED

const int DOWN = TILE_M / OWN_M, ACROSS = TILE_N / OWN_N;  // invocations along m and n
// An operand that is transposed into shared memory gets one vector of padding per line, to avoid bank conflicts.
const int A_PITCH = TILE_M / 4 + (a_along ? 1 : 0), B_PITCH = TILE_N / 4 + (b_along ? 1 : 0);
const int B_START = TILE_K * A_PITCH;

shared vec4 tiles[B_START + TILE_K * B_PITCH];
vec4 sums[OWN_M * OWN_N / 4];
uint own_row, own_column;

void put(bool is_b, uint row, uint depth, uvec4 chunk) {
  int pitch = is_b ? B_PITCH : A_PITCH, vector = is_b ? B_VECTOR : A_VECTOR;
  bool along = is_b ? b_along : a_along;
  uint at = (is_b ? B_START : 0) + depth * pitch + row / 4;
  vec4 values = unpack4(chunk, 0, TYPE);
  if (!along && vector == 4) tiles[at] = values;
  else UNROLLED(i, vector) tiles[along ? at + i * pitch : at][along ? row % 4 : row % 4 + i] = values[i];
}

void multiply() {
  UNROLLED(depth, TILE_K) {
    vec4 left[OWN_M / 4], right[OWN_N / 4];
    UNROLLED(i, OWN_M / 4) left[i] = tiles[own_row + (depth * A_PITCH + i * DOWN)];
    UNROLLED(j, OWN_N / 4) right[j] = tiles[own_column + (B_START + depth * B_PITCH + j * ACROSS)];
    UNROLLED(i, OWN_M) UNROLLED(j, OWN_N / 4) sums[i * (OWN_N / 4) + j] += left[i / 4][i % 4] * right[j];
  }
}

void main() {
  self = gl_LocalInvocationID.x;
  Job job = job_at(group_index());
  if (job.batch >= batches) return;  // uniform across the workgroup
  // Pairs of invocations read the same vector of each tile, which shared memory serves at twice the rate.
  own_row = self % 2 + self / (2 * ACROSS) * 2;
  own_column = self / 2 % ACROSS;
  start(job);
  [[dont_unroll]] do {
    uint chain_last = CHAINED ? min(job.step + CHAIN / TILE_K - 1, job.last) : job.last;
    UNROLLED(i, OWN_M * OWN_N / 4) sums[i] = vec4(0);
    [[dont_unroll]] do {
      stash();
      barrier();
      if (job.step < job.last) fetch(job.step + 1);
      multiply();
      barrier();
    } while (++job.step <= chain_last);
    chains_after = CHAINED && job.step <= job.last;
    UNROLLED(j, OWN_N / 4) {
      locate_strip(job, 4 * (int(own_column) + j * ACROSS));
      UNROLLED(i, OWN_M) store_strip(job, 4 * (int(own_row) + i / 4 * DOWN) + i % 4, sums[i * (OWN_N / 4) + j]);
    }
    chains_before = true;
  } while (chains_after);
}
