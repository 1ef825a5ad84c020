// GEMM with ordinary multiplies and fp32 sums in registers. An invocation owns OWN_M x OWN_N sums, as 4 x 4 blocks
// spread over the tile so that neighbours read neighbouring rows.
//
// Both tiles are in shared memory as (k, row). A "quad" there is 16 bytes: four rows of one fp32, or with PAIRS, of two
// fp16 that are adjacent along k. For PAIRS the including file defines `dot_add`.
#define CHUNK_OF(vector) (vector)
#include "gemm/core.glsl"

layout(constant_id = 20) const int OWN_M = 4;
layout(constant_id = 21) const int OWN_N = 4;
layout(constant_id = 22) const int CHAIN = 512;  // terms per chain, if CHAINED

const int DOWN = TILE_M / OWN_M, ACROSS = TILE_N / OWN_N;  // invocations along m and n
// An operand that is transposed into shared memory gets one quad of padding per line, to avoid bank conflicts.
const int A_PITCH = TILE_M / 4 + (a_along ? 1 : 0), B_PITCH = TILE_N / 4 + (b_along ? 1 : 0);
const int LINES = PAIRS != 0 ? TILE_K / 2 : TILE_K, B_START = LINES * A_PITCH, QUADS = B_START + LINES * B_PITCH;

vec4 sums[OWN_M * OWN_N / 4];
uint own_row, own_column;

uint shuffled(uint row) { return row; }

#if PAIRS
shared f16vec4 tiles[2 * QUADS];

#define Quad f16mat4x2
Quad quad_at(uint at) { return Quad(tiles[2 * at], tiles[2 * at + 1]); }

void multiply_add(inout vec4 sums, f16vec2 left, Quad right) { UNROLLED(i, 4) sums[i] = dot_add(left, right[i], sums[i]); }

void put(bool is_b, uint row, int down, uint depth, uvec4 chunk) {
  row += down;
  int pitch = is_b ? B_PITCH : A_PITCH, vector = is_b ? B_VECTOR : A_VECTOR;
  bool along = is_b ? b_along : a_along;
  uint at = 2 * ((is_b ? B_START : 0) + depth / 2 * pitch) + row / 2, lane = row % 2 * 2 + depth % 2;
  UNROLLED(i, vector)
    tiles[at + i / 2 * (along ? 2 * pitch : 1)][lane + i % 2 * (along ? 1 : 2)] = unpackFloat2x16(chunk[i / 2])[i % 2];
}
#else
shared vec4 tiles[QUADS];

#define Quad vec4
Quad quad_at(uint at) { return tiles[at]; }

void multiply_add(inout vec4 sums, float left, Quad right) { sums += left * right; }

void put(bool is_b, uint row, int down, uint depth, uvec4 chunk) {
  row += down;
  int pitch = is_b ? B_PITCH : A_PITCH, vector = is_b ? B_VECTOR : A_VECTOR;
  bool along = is_b ? b_along : a_along;
  uint at = (is_b ? B_START : 0) + depth * pitch + row / 4;
#ifdef QUANTIZED
  vec4 values = unpack4(chunk, 0, is_b ? FLOAT32 : TYPE);
#else
  vec4 values = unpack4(chunk, 0, TYPE);
#endif
  if (!along && vector == 4) tiles[at] = values;
  else UNROLLED(i, vector) tiles[along ? at + i * pitch : at][along ? row % 4 : row % 4 + i] = values[i];
}
#endif

void multiply() {
  UNROLLED(line, LINES) {
    Quad left[OWN_M / 4], right[OWN_N / 4];
    UNROLLED(i, OWN_M / 4) left[i] = quad_at(own_row + (line * A_PITCH + i * DOWN));
    UNROLLED(j, OWN_N / 4) right[j] = quad_at(own_column + (B_START + line * B_PITCH + j * ACROSS));
    UNROLLED(i, OWN_M) UNROLLED(j, OWN_N / 4) multiply_add(sums[i * (OWN_N / 4) + j], left[i / 4][i % 4], right[j]);
  }
}

void main() {
  self = gl_LocalInvocationID.x;
  Job job = job_at(group_index());
  if (job.batch >= batches) return;  // uniform across the workgroup
  // Pairs of invocations read the same quad of each tile, which shared memory serves at twice the rate.
  own_row = self % 2 + self / (2 * ACROSS) * 2;
  own_column = self / 2 % ACROSS;
  start(job);
  [[dont_unroll]] do {
    uint chain_last = CHAINED ? min(job.step + CHAIN / TILE_K - 1, job.last) : job.last;
    UNROLLED(i, OWN_M * OWN_N / 4) sums[i] = vec4(0);
    [[dont_unroll]] do {
      stash(true);
      barrier();
      if (job.step < job.last) fetch(job.step + 1, true);
      multiply();
      barrier();
    } while (++job.step <= chain_last);
    chains_after = CHAINED && job.step <= job.last;
    // This adds 0. Otherwise a driver may compute the address of every sum before the first chain, and keep them all.
    if (CHAINED) job.column += int(job.step >> 31);
    UNROLLED(j, OWN_N / 4) {
      locate_strip(job, 4 * (int(own_column) + j * ACROSS));
      UNROLLED(quad, OWN_M / 4) {
        int row = 4 * (int(own_row) + quad * DOWN);
        uvec4 ahead[4];
        UNROLLED(i, 4) ahead[i] = fetch_strip(job, row + i);
        UNROLLED(i, 4) store_strip(job, row + i, sums[(4 * quad + i) * (OWN_N / 4) + j], ahead[i]);
      }
    }
    chains_before = true;
  } while (chains_after);
}
