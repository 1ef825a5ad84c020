// Attention on cooperative matrices (fragments), for the 16-bit type ELEMENT with fp32 sums. A fragment's N must equal
// its K. A subgroup keeps DOWN fragments of queries and their sums in registers. Keys and values pass through shared
// memory a tile at a time, while the next tile loads. Each subgroup goes through a tile in steps of ACROSS fragments.
//
// A head that is too large for one subgroup's registers is shared by SLICES of them. Each takes a part of the depth and
// a part of the columns, and they add their partial scores through shared memory.
//
// A row's maximum is costly to find in a fragment, so a peak (see job.glsl) is raised only when a score exceeds it by
// more than SLACK. Other steps work element by element. Loops over fragments are not nested, for the reason in
// gemm/cooperative.glsl. A "desk" is a subgroup's scratch area in shared memory (see fragments.glsl).
//
// Every subgroup takes every step, even if its rows see none of those keys. Around a branch that depends on the
// subgroup, NVIDIA's compiler copies and spills the sums, which costs more than the steps.
#include "include/fragment_types.glsl"
#define FRAGMENT_K FRAGMENT_N
#extension GL_KHR_shader_subgroup_shuffle : require
#extension GL_KHR_shader_subgroup_vote : require
#define CHUNK 8
#include "attention/job.glsl"

layout(constant_id = 20) const int SUBGROUP = 32;
layout(constant_id = 21) const int FRAGMENT_M = 16;
layout(constant_id = 22) const int FRAGMENT_N = 16;
layout(constant_id = 23) const int ACROSS = 2;
layout(constant_id = 24) const int MASK_VECTOR = 1;
layout(constant_id = 25) const bool DIRECT = true;  // false always converts the weights through the desk
layout(constant_id = 26) const bool LOCKSTEP = false;  // a software driver, where a subgroup is one SIMD vector
layout(constant_id = 27) const int DOWN = 1;  // 1 or 2
layout(constant_id = 28) const int SLICES = 1;
layout(constant_id = 29) const bool KNOWN = false;  // the fragments are as include/fragment_layout.glsl says

const float SLACK = 10.0;  // exp(SLACK) fits in fp16
const int STEP = ACROSS * FRAGMENT_N, OWN_ROWS = DOWN * FRAGMENT_M;
const int DEEP = (DEPTH + SLICES * FRAGMENT_N - 1) / (SLICES * FRAGMENT_N), WIDE = COLUMNS / SLICES / FRAGMENT_N;
// A LINE is a row's length in 16-byte chunks. A GAP is its stride in shared memory, odd to avoid bank conflicts.
const int KEY_LINE = SLICES * DEEP * FRAGMENT_N / 8, VALUE_LINE = COLUMNS / 8, MASK_LINE = STEP * MASK_SIZE / 16;
const int KEY_GAP = KEY_LINE | 1, VALUE_GAP = VALUE_LINE | 1, MASK_GAP = MASK_LINE | 1, DESK_PITCH = FRAGMENT_N / 4 + 1;
const int VALUES = KEYS * KEY_GAP, DESKS = VALUES + KEYS * VALUE_GAP;
const int SUMS_CHUNKS = FRAGMENT_M * DESK_PITCH, SUMS_DESK = (SLICES > 1 ? DOWN * ACROSS : 1) * SUMS_CHUNKS;
const int MASK_DESK = MASK_TYPE == 0 ? 0 : OWN_ROWS * MASK_GAP, DESK = MASK_DESK > SUMS_DESK ? MASK_DESK : SUMS_DESK;
const int USED = DESKS + THREADS / SUBGROUP * DESK;
const int QUERY_SHARE = (ROWS * KEY_LINE + THREADS - 1) / THREADS;
const int KEY_SHARE = (KEYS * KEY_LINE + THREADS - 1) / THREADS;
const int VALUE_SHARE = (KEYS * VALUE_LINE + THREADS - 1) / THREADS;
const int MASK_SHARE = (OWN_ROWS * MASK_LINE + SUBGROUP - 1) / SUBGROUP;

shared uvec4 tiles[USED > ROWS * KEY_GAP ? USED : ROWS * KEY_GAP];  // it holds the queries at first

#include "attention/fragments.glsl"

// In these arrays the fastest index is an invocation's element, if they have one, and the next is the fragment's row.
const int OWN = DOWN * LENGTH;
Left own_queries[DEEP * DOWN];
Sums sums[WIDE * DOWN], totals[DOWN];  // every column of `totals` is the same
Sums products[ACROSS * DOWN];
float scores[ACROSS * OWN], peaks[OWN];
int own_row, slice;

// The row, within the subgroup's, of element `e` of `scores` or `peaks`.
int own_row_of(int e) { return e % OWN / LENGTH * FRAGMENT_M + row_of(e % LENGTH); }
// The first element that is known to be in the same row as `e`. Only its peak and its total are used.
int first_of(int e) { return KNOWN ? e / LANE_COLUMNS * LANE_COLUMNS : e; }

#include "attention/staging.glsl"

// Replaces `products` with their totals over the slices. Every slice adds in the same order, and gets the same bits.
void add_slices() {
  UNROLLED(n, ACROSS * DOWN) coopMatStore(products[n], tiles, desk + n * SUMS_CHUNKS, DESK_PITCH, BY_ROWS);
  barrier();
  UNROLLED(n, SLICES * ACROSS * DOWN) {
    int other = n / (ACROSS * DOWN), which = n % (ACROSS * DOWN);
    Sums partial;
    coopMatLoad(partial, tiles, desk + (other - slice) * DESK + which * SUMS_CHUNKS, DESK_PITCH, BY_ROWS);
    if (other == 0) products[which] = partial;
    else products[which] = products[which] + partial;
  }
  barrier();
}

// Computes the masked scores of the step that begins at key `start`, which is row `line` of the tile.
void find_scores(int start, int line) {
  if (MASK_TYPE != 0 && SLICES == 1) swap_mask(start + STEP);
  UNROLLED(n, ACROSS * DOWN) products[n] = Sums(0.0);
  Right right;
  UNROLLED(n, DEEP * ACROSS * DOWN) {
    int d = n / (ACROSS * DOWN), j = n / DOWN % ACROSS, i = n % DOWN;
    int at = (line + j * FRAGMENT_N) * KEY_GAP + (slice * DEEP + d) * (FRAGMENT_N / 8);
    if (i == 0) coopMatLoad(right, tiles, at, KEY_GAP, BY_COLUMNS);
    products[j * DOWN + i] = coopMatMulAdd(own_queries[d * DOWN + i], right, products[j * DOWN + i]);
  }
  if (SLICES > 1) add_slices();
  if (MASK_TYPE != 0 && SLICES > 1) swap_mask(start + STEP);
  UNROLLED(e, ACROSS * OWN) {
    uint bits = MASK_TYPE == 0 ? 0u : mask_bits(own_row_of(e), e / OWN, column_of(e % LENGTH));
    scores[e] = score_of(products[e / LENGTH][e % LENGTH], bits);
  }
  if (MASK_TYPE != 0) share_desk();
  [[dont_flatten]] if (is_hidden(first_row, start + STEP - 1)) UNROLLED(e, ACROSS * OWN) {
    int column = start + e / OWN * FRAGMENT_N + column_of(e % LENGTH);
    scores[e] = is_hidden(own_row + own_row_of(e), column) ? -INFINITY : scores[e];
  }
}

// Replaces each element of a fragment with the maximum of its row. Only elements that are `first_of` theirs count.
void spread_maxima(inout Sums spread) {
  if (KNOWN) {
    UNROLLED(i, LENGTH) {
      float most = spread[first_of(i)];
      if (i == first_of(i)) UNROLLED(bit, 3)
        if (1 << bit < ROW_LANES) most = max(most, subgroupShuffleXor(most, 1 << bit));
      spread[i] = most;
    }
    return;
  }
  put_on_desk(spread);
  share_desk();
  if (lane < FRAGMENT_M) {
    uint at = desk + lane * DESK_PITCH;
    vec4 some = read_desk(at);
    UNROLLED(j, FRAGMENT_N / 4 - 1) some = max(some, read_desk(at + j + 1));
    tiles[at].x = floatBitsToUint(max(max(some.x, some.y), max(some.z, some.w)));
  }
  share_desk();
  UNROLLED(i, LENGTH) spread[i] = uintBitsToFloat(tiles[desk + row_of(i) * DESK_PITCH].x);
  share_desk();
}

// Sets the peaks of one row of fragments to the maxima of `highest`, and rescales its sums and totals.
void raise_row(int row, float highest[OWN]) {
  Sums spread;
  UNROLLED(i, LENGTH) spread[i] = max(highest[row * LENGTH + i], peaks[row * LENGTH + i]);
  spread_maxima(spread);
  UNROLLED(i, LENGTH) {
    float peak = spread[i];
    spread[i] = i == first_of(i) ? weight(peaks[row * LENGTH + i], peak) : spread[first_of(i)];
    peaks[row * LENGTH + i] = peak;
  }
  totals[row] = totals[row] * spread;
  UNROLLED(n, WIDE) sums[n * DOWN + row] = sums[n * DOWN + row] * spread;
}

// If any score exceeds its row's peak by more than SLACK, raises all the peaks.
void raise_peaks() {
  float highest[OWN];
  UNROLLED(e, OWN) highest[e] = scores[e];
  UNROLLED(e, ACROSS * OWN) {
    int first = first_of(e % OWN);
    if (e != first) highest[first] = max(highest[first], scores[e]);
  }
  bool passed = false;
  UNROLLED(e, OWN) if (e == first_of(e)) passed = highest[e] - peaks[e] > SLACK ? true : passed;
  if (!subgroupAny(passed)) return;
  raise_row(0, highest);
  if (DOWN > 1) raise_row(DOWN - 1, highest);
}

// Turns the scores into softmax weights, and adds the weights times the step's values to the sums.
void add_values(int line) {
  Left weights[ACROSS * DOWN];
  UNROLLED(e, ACROSS * OWN) scores[e] = weight(scores[e], peaks[first_of(e % OWN)]);
  UNROLLED(n, ACROSS * DOWN) weights[n] = Left(ELEMENT(0.0));
  if (DIRECT) UNROLLED(e, ACROSS * OWN) weights[e / LENGTH][e % LENGTH] = ELEMENT(scores[e]);
  if (!KNOWN && !alike) [[dont_unroll]] for (int turn = 0; turn < ACROSS * DOWN; turn++) {
    Sums wide = Sums(0.0);
    UNROLLED(e, ACROSS * OWN) wide[e % LENGTH] = e / LENGTH == turn ? scores[e] : wide[e % LENGTH];
    put_on_desk(wide);
    Left narrow = left_from_desk();
    UNROLLED(n, ACROSS * DOWN) if (n == turn) weights[n] = narrow;
  }
  Right right;
  UNROLLED(n, ACROSS * WIDE * DOWN) {
    int j = n / (WIDE * DOWN), w = n / DOWN % WIDE, i = n % DOWN;
    int at = VALUES + (line + j * FRAGMENT_N) * VALUE_GAP + (slice * WIDE + w) * (FRAGMENT_N / 8);
    if (i == 0) coopMatLoad(right, tiles, at, VALUE_GAP, BY_ROWS);
    sums[w * DOWN + i] = coopMatMulAdd(weights[j * DOWN + i], right, sums[w * DOWN + i]);
  }
  UNROLLED(n, ACROSS * DOWN) totals[n % DOWN] = coopMatMulAdd(weights[n], Right(ELEMENT(1.0)), totals[n % DOWN]);
}

void take_step(int start, int line) {
  find_scores(start + line, line);
  raise_peaks();
  add_values(line);
}

// Takes the steps of the tile at key `start`.
void take_tile(int start) {
  swap_tile(start + KEYS);
  take_step(start, 0);
  if (KEYS > STEP) take_step(start, STEP);
  if (KEYS > 2 * STEP) take_step(start, 2 * STEP);
  if (KEYS > 3 * STEP) take_step(start, 3 * STEP);
}

void main() {
  lane = gl_SubgroupInvocationID;
  desk = DESKS + gl_SubgroupID * DESK;
  slice = int(gl_SubgroupID % uint(SLICES));
  if (!locate_job()) return;  // uniform across the workgroup
  own_row = first_row + int(gl_SubgroupID / uint(SLICES)) * OWN_ROWS;
  begin();
  UNROLLED(n, WIDE * DOWN) sums[n] = Sums(0.0);
  UNROLLED(n, DOWN) totals[n] = Sums(0.0);
  UNROLLED(e, OWN) peaks[e] = LOWEST;
  [[dont_unroll]] for (int start = first_key; start < end_key; start += KEYS) take_tile(start);
  if (first_key >= end_key) barrier();  // the desks reuse the memory of the queries
  finish();
}
