// GEMM on cooperative matrices, for the 16-bit type ELEMENT with fp32 sums. A fragment is one cooperative matrix.
// Tiles keep their operand's orientation in shared memory. A subgroup owns OWN_M x OWN_N sums. With SLICES above 1,
// that many subgroups work on the same sums, and each takes a part of TILE_K.
//
// NVIDIA keeps an array of fragments in registers only if every loop over it has a specialization constant as its
// bound, and holds no barrier or other such loop. Otherwise it is ten times slower, so some loops are written out.
#include "include/fragment_types.glsl"
#include "include/common.glsl"

// With BRANCHLESS, results that are not wanted are stored at SINK, which nothing reads. Branches around the stores keep
// a driver from overlapping the loads of a residual. Without one they are cheaper than many stores to one address.
layout(constant_id = 29) const bool BRANCHLESS = false;
#define SINK advance(Address(zeros), 1, 128)
#define CHUNK_OF(vector) 8
#ifdef PLANES
void put_split(bool is_b, uint row, int down, uint depth, uvec4 first, uvec4 second);
#endif
#include "gemm/core.glsl"

layout(constant_id = 20) const int OWN_M = 32;  // at most seven fragments
layout(constant_id = 21) const int OWN_N = 32;  // a power of two, or three times one if DOWN is at most 3
layout(constant_id = 22) const int SLICES = 1;
layout(constant_id = 23) const int SUBGROUP = 32;
layout(constant_id = 24) const int FRAGMENT_M = 16;
layout(constant_id = 25) const int FRAGMENT_N = 16;
layout(constant_id = 26) const int FRAGMENT_K = 16;
layout(constant_id = 27) const bool EARLY = false;  // fetch as soon as registers are free; suits short steps
layout(constant_id = 28) const bool REPEAT = false;  // each workgroup runs several jobs in turn
layout(constant_id = 30) const bool DIRECT = false;  // store by direct.glsl, and not by bands.glsl

// The number of a subgroup's fragments along m, n and k. DEEP is 2 or 4.
const int DOWN = OWN_M / FRAGMENT_M, ACROSS = OWN_N / FRAGMENT_N, DEEP = PLANES * TILE_K / SLICES / FRAGMENT_K;
// To avoid bank conflicts, a fragment's rows are an odd number of 16-byte chunks apart. To keep that padding small, an
// operand with stride 1 along k puts the same row of all its fragments in one line. A PATCH needs them evenly apart.
const int A_LINES = PATCH ? TILE_M : a_along ? FRAGMENT_M : PLANES * TILE_K, A_PITCH = PLANES * a_chunks / A_LINES | 1;
const int B_LINES = b_along ? FRAGMENT_N : PLANES * TILE_K, B_PITCH = PLANES * b_chunks / B_LINES | 1;
const int B_START = A_LINES * A_PITCH, OPERANDS = B_START + B_LINES * B_PITCH;
// Results are stored in bands of FRAGMENT_M x BAND_N, which are halved if whole ones would need more shared memory than
// the operands, and cut in three if OWN_N is no power of two. Their rows have two chunks of padding, to avoid bank
// conflicts.
const int WHOLE_BANDS = THREADS / SUBGROUP * FRAGMENT_M * (OWN_N / 4 + 2), HALF_N = ACROSS > 1 ? OWN_N / 2 : OWN_N;
const int FITTING_N = DOWN > 4 ? OWN_N : WHOLE_BANDS > OPERANDS ? HALF_N : OWN_N;  // a subgroup has at most nine bands
const int BAND_N = IS_MULTIPLE(ACROSS, 3) ? OWN_N / 3 : FITTING_N, SUMS_PITCH = BAND_N / 4 + 2;
const int BAND = FRAGMENT_M * SUMS_PITCH, BANDS = THREADS / SUBGROUP * BAND;

shared uvec4 tiles[DIRECT || OPERANDS > BANDS ? OPERANDS : BANDS];
Sums sums[DOWN * ACROSS];
Left left[2 * DOWN];  // double-buffered: one fragment along k loads while the other is multiplied
Right right[2 * ACROSS];
uint own_row, own_column, slice;
int tap;  // how many rows down the current step reads a PATCH

#include "include/fragment_layout.glsl"
#include "gemm/bands.glsl"
#include "gemm/direct.glsl"

// Returns the index, within an operand's tile, of the chunk that holds (row, depth).
uint chunk_at(bool is_b, uint row, uint depth) {
  uint pitch = is_b ? B_PITCH : A_PITCH, lines = is_b ? B_LINES : A_LINES;
  if (is_b ? b_along : a_along) return row % lines * pitch + row / lines * (PLANES * TILE_K / 8) + depth / 8;
  return depth * pitch + row / 8;
}

void put(bool is_b, uint row, int down, uint depth, uvec4 chunk) {
  tiles[chunk_at(is_b, row, depth) + (chunk_at(is_b, down, 0) + (is_b ? B_START : 0))] = chunk;
}

#if PLANES == 2
#include "gemm/split.glsl"
#endif

void load_fragments(int depth) {
  uint first = slice * (TILE_K / SLICES);
  int deeper = depth / PLANES * FRAGMENT_K + depth % PLANES * TILE_K;
  uint a_at = chunk_at(false, own_row, first) + (PATCH ? tap * A_PITCH : 0);
  uint b_at = B_START + chunk_at(true, own_column, first);
  UNROLLED(j, ACROSS) {
    uint at = b_at + chunk_at(true, j * FRAGMENT_N, deeper);
    if (b_along) coopMatLoad(right[depth % 2 * ACROSS + j], tiles, at, B_PITCH, BY_COLUMNS);
    else coopMatLoad(right[depth % 2 * ACROSS + j], tiles, at, B_PITCH, BY_ROWS);
  }
  UNROLLED(i, DOWN) {
    uint at = a_at + chunk_at(false, i * FRAGMENT_M, deeper);
    if (a_along) coopMatLoad(left[depth % 2 * DOWN + i], tiles, at, A_PITCH, BY_ROWS);
    else coopMatLoad(left[depth % 2 * DOWN + i], tiles, at, A_PITCH, BY_COLUMNS);
  }
}

// Multiplies the first (0) or second (1) half of this subgroup's fragments at one depth.
void multiply_half(int depth, int which) {
  UNROLLED(i, DOWN * ACROSS) if (2 * i / (DOWN * ACROSS) == which)
    sums[i] = coopMatMulAdd(left[depth % 2 * DOWN + i / ACROSS], right[depth % 2 * ACROSS + i % ACROSS], sums[i]);
}

// With two planes, multiplies the high parts. They are in different buffers, so this comes before the next load.
void multiply_across(int depth) {
  if (PLANES == 2 && depth % 2 == 1)
    UNROLLED(i, DOWN * ACROSS) sums[i] = coopMatMulAdd(left[i / ACROSS], right[ACROSS + i % ACROSS], sums[i]);
}

void multiply(int depth) {
  multiply_across(depth);
  if (depth + 1 < DEEP) load_fragments(depth + 1);
  multiply_half(depth, 0);
  multiply_half(depth, 1);
}

// Multiplies every depth but the last, whose fragments stay in registers.
void multiply_all_but_last() {
  multiply(0);
  if (DEEP > 2) {
    multiply(1);
    multiply(2);
  }
}

// Finishes the step before `step`, and begins that one. `x` is its tap in a row of a PATCH, or else 0.
void take_step(uint step, uint last, const int x) {
  if (!EARLY) fetch(step, x == 0);
  multiply_all_but_last();
  barrier();
  stash(x == 0);
  if (EARLY) fetch(min(step + 1, last), x == SHARING - 1 && (!PATCH || step < last));
  multiply_across(DEEP - 1);
  multiply_half(DEEP - 1, 0);
  barrier();
  tap = x;
  load_fragments(0);
  multiply_half(DEEP - 1, 1);
}

// Runs steps `step` to `last` along k, and leaves the last in shared memory for the caller to multiply. That memory
// holds only one tile, so each step saves its last depth to multiply while the tile is being replaced.
void accumulate(uint step, uint last) {
  UNROLLED(i, DOWN * ACROSS) sums[i] = Sums(0.0);
  stash(true);
  barrier();
  tap = 0;
  load_fragments(0);
  if (EARLY) fetch(min(step + 1, last), !PATCH);
  if (PATCH) [[dont_unroll]] while (true) {
    take_step(++step, last, 1);
    take_step(++step, last, 2);
    if (step >= last) break;
    take_step(++step, last, 0);
  }
  else [[dont_unroll]] while (step++ < last) take_step(step, last, 0);
}

// Starts the loads of this job's epilogue and, with REPEAT, of the next job, which it returns.
Job look_ahead(Job job, inout uint index) {
  if (DIRECT) locate_direct(job);
  else locate_bands(job, 0);
  if (REPEAT) start(job = job_at(index += workgroups));
  return job;
}

// Every branch here is taken by the whole workgroup or by none of it.
void main() {
  self = gl_SubgroupID * SUBGROUP + gl_SubgroupInvocationID;
  uint rest = gl_SubgroupID, index = group_index();
  slice = uint(split(rest, SLICES));
  own_column = uint(split(rest, TILE_N / OWN_N) * OWN_N);
  own_row = rest * OWN_M;
  Job job = job_at(index);
  if (REPEAT ? index >= workgroups : job.batch >= batches) return;
  start(job);
  [[dont_unroll]] do {
    accumulate(job.step, job.last);
    Job done = job;
    if (DIRECT) job = look_ahead(done, index);  // bands have no registers to spare yet
    multiply_all_but_last();
    barrier();
    if (!DIRECT) job = look_ahead(done, index);
    multiply(DEEP - 1);
    if (DIRECT) store_direct(done);
    else store_bands(done);
    if (REPEAT && !DIRECT) barrier();
  } while (REPEAT && job.batch < batches);
}
