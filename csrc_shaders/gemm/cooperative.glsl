// The core on matrix units, for the 16-bit type ELEMENT with fp32 sums. Tiles keep their operand's orientation in
// shared memory. A subgroup owns OWN_M x OWN_N sums; SLICES subgroups share those, each taking part of TILE_K.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require
#include "include/common.glsl"

#define CHUNK_OF(vector) 8
const int STRIP = 8;
#include "gemm/core.glsl"

layout(constant_id = 20) const int OWN_M = 32;
layout(constant_id = 21) const int OWN_N = 32;  // OWN_N / STRIP divides SUBGROUP
layout(constant_id = 22) const int SLICES = 1;
layout(constant_id = 23) const int SUBGROUP = 32;
layout(constant_id = 24) const int FRAGMENT_M = 16;
layout(constant_id = 25) const int FRAGMENT_N = 16;
layout(constant_id = 26) const int FRAGMENT_K = 16;

#define Sums coopmat<float, gl_ScopeSubgroup, FRAGMENT_M, FRAGMENT_N, gl_MatrixUseAccumulator>
#define Left coopmat<ELEMENT, gl_ScopeSubgroup, FRAGMENT_M, FRAGMENT_K, gl_MatrixUseA>
#define Right coopmat<ELEMENT, gl_ScopeSubgroup, FRAGMENT_K, FRAGMENT_N, gl_MatrixUseB>
#define BY_ROWS gl_CooperativeMatrixLayoutRowMajor
#define BY_COLUMNS gl_CooperativeMatrixLayoutColumnMajor

const int DOWN = OWN_M / FRAGMENT_M, ACROSS = OWN_N / FRAGMENT_N;  // fragments a subgroup
// Lines have a spare chunk, against bank conflicts.
const int A_PITCH = a_line + 1, B_PITCH = b_line + 1, SUMS_PITCH = OWN_N / 4 + 1;
const int B_START = a_chunks / a_line * A_PITCH, STAGE = B_START + b_chunks / b_line * B_PITCH;
const int BAND = FRAGMENT_M * SUMS_PITCH, BANDS = THREADS / SUBGROUP * BAND;

shared uvec4 tiles[STAGES * STAGE > BANDS ? STAGES * STAGE : BANDS];
Sums sums[DOWN * ACROSS];
uint own_row, own_column, slice;

uint chunk_at(bool is_b, uint row, uint depth) {
  uint pitch = is_b ? B_PITCH : A_PITCH;
  return (is_b ? b_along : a_along) ? row * pitch + depth / 8 : depth * pitch + row / 8;
}

void put(bool is_b, int stage, uint row, uint depth, uvec4 chunk) {
  tiles[stage * STAGE + (is_b ? B_START : 0) + chunk_at(is_b, row, depth)] = chunk;
}

void multiply(int stage) {
  uint first = slice * (TILE_K / SLICES);
  uint a_at = stage * STAGE + chunk_at(false, own_row, first);
  uint b_at = stage * STAGE + B_START + chunk_at(true, own_column, first);
  UNROLLED(step, TILE_K / SLICES / FRAGMENT_K) {
    Left left[DOWN];
    UNROLLED(i, DOWN) {
      uint at = a_at + chunk_at(false, i * FRAGMENT_M, step * FRAGMENT_K);
      if (a_along) coopMatLoad(left[i], tiles, at, A_PITCH, BY_ROWS);
      else coopMatLoad(left[i], tiles, at, A_PITCH, BY_COLUMNS);
    }
    UNROLLED(j, ACROSS) {
      Right right;
      uint at = b_at + chunk_at(true, j * FRAGMENT_N, step * FRAGMENT_K);
      if (b_along) coopMatLoad(right, tiles, at, B_PITCH, BY_COLUMNS);
      else coopMatLoad(right, tiles, at, B_PITCH, BY_ROWS);
      UNROLLED(i, DOWN) sums[i * ACROSS + j] = coopMatMulAdd(left[i], right, sums[i * ACROSS + j]);
    }
  }
}

void share_bands() {
  if (SLICES == 1) subgroupBarrier();
  else barrier();
}

// A fragment's layout is opaque, so each band of FRAGMENT_M rows goes through shared memory to become strips.
void store_all() {
  const int STRIPS = OWN_N / STRIP, ROWS_A_PASS = SLICES * SUBGROUP / STRIPS;
  uint lane = self % (SLICES * SUBGROUP), strip = lane % STRIPS;
  locate_strip(int(own_column + strip * STRIP));
  if (STAGES > 1) barrier();
  UNROLLED(i, DOWN) {
    UNROLLED(j, ACROSS) coopMatStore(sums[i * ACROSS + j], tiles, gl_SubgroupID * BAND + j * FRAGMENT_N / 4, SUMS_PITCH, BY_ROWS);
    share_bands();
    UNROLLED(pass, (FRAGMENT_M + ROWS_A_PASS - 1) / ROWS_A_PASS) {
      uint row = lane / STRIPS + pass * ROWS_A_PASS;
      if (ROWS_A_PASS <= FRAGMENT_M || row < FRAGMENT_M) {
        uint at = (gl_SubgroupID - slice) * BAND + row * SUMS_PITCH + 2 * strip;
        vec4 total[2];
        UNROLLED(s, SLICES) UNROLLED(part, 2) {
          vec4 some = uintBitsToFloat(tiles[at + s * BAND + part]);
          total[part] = s == 0 ? some : total[part] + some;
        }
        store_strip(int(own_row + row) + i * FRAGMENT_M, total);
      }
    }
    if (i + 1 < DOWN) share_bands();
  }
}

void main() {
  self = gl_SubgroupID * SUBGROUP + gl_SubgroupInvocationID;
  if (!locate()) return;  // the whole workgroup, or none of it
  uint rest = gl_SubgroupID;
  slice = uint(split(rest, SLICES));
  own_column = uint(split(rest, TILE_N / OWN_N) * OWN_N);
  own_row = rest * OWN_M;
  UNROLLED(i, DOWN * ACROSS) sums[i] = Sums(0.0);
  accumulate();
  store_all();
}
