// Attention on cooperative matrices (fragments), for the 16-bit type ELEMENT with fp32 sums. A fragment's N must equal
// its K. A subgroup keeps FRAGMENT_M queries and their sums in registers. Keys and values pass through shared memory a
// tile at a time, while the next tile loads. Each subgroup goes through a tile in steps of ACROSS fragments.
//
// A row's maximum is costly to find in a fragment, so a peak (see job.glsl) is raised only when a score exceeds it by
// more than SLACK. Other steps work element by element. Loops over fragments are not nested, for the reason in
// gemm/cooperative.glsl. A "desk" is a subgroup's scratch area in shared memory (see fragments.glsl).
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require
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

const float SLACK = 10.0;  // exp(SLACK) fits in fp16
const int STEP = ACROSS * FRAGMENT_N;
const int DEEP = (DEPTH + FRAGMENT_N - 1) / FRAGMENT_N, WIDE = COLUMNS / FRAGMENT_N;
// A LINE is a row's length in 16-byte chunks. A GAP is its stride in shared memory, odd to avoid bank conflicts.
const int KEY_LINE = DEEP * FRAGMENT_N / 8, VALUE_LINE = COLUMNS / 8, MASK_LINE = STEP * MASK_SIZE / 16;
const int KEY_GAP = KEY_LINE | 1, VALUE_GAP = VALUE_LINE | 1, MASK_GAP = MASK_LINE | 1, DESK_PITCH = FRAGMENT_N / 4 + 1;
const int VALUES = KEYS * KEY_GAP, DESKS = VALUES + KEYS * VALUE_GAP;
const int DESK = FRAGMENT_M * (MASK_GAP > DESK_PITCH ? MASK_GAP : DESK_PITCH);
const int USED = DESKS + ROWS / FRAGMENT_M * DESK;
const int QUERY_SHARE = (ROWS * KEY_LINE + THREADS - 1) / THREADS;
const int KEY_SHARE = (KEYS * KEY_LINE + THREADS - 1) / THREADS;
const int VALUE_SHARE = (KEYS * VALUE_LINE + THREADS - 1) / THREADS;
const int MASK_SHARE = (FRAGMENT_M * MASK_LINE + SUBGROUP - 1) / SUBGROUP;

shared uvec4 tiles[USED > ROWS * KEY_GAP ? USED : ROWS * KEY_GAP];  // it holds the queries at first

#include "attention/fragments.glsl"

Left own_queries[DEEP];
Sums sums[WIDE], totals;  // every column of `totals` is the same
float scores[ACROSS * LENGTH], peaks[LENGTH];
int own_row;

#include "attention/staging.glsl"

// The row and column, within a step, of element `e` of `scores`.
int score_row(int e) { return row_of(e % LENGTH); }
int score_column(int e) { return e / LENGTH * FRAGMENT_N + column_of(e % LENGTH); }

// Computes the masked scores of the step that begins at key `start`, which is row `line` of the tile.
void find_scores(int start, int line) {
  if (MASK_TYPE != 0) swap_mask(start + STEP);
  Sums products[ACROSS];
  UNROLLED(n, ACROSS) products[n] = Sums(0.0);
  UNROLLED(n, DEEP * ACROSS) {
    int d = n / ACROSS, j = n % ACROSS;
    Right right;
    coopMatLoad(right, tiles, (line + j * FRAGMENT_N) * KEY_GAP + d * FRAGMENT_N / 8, KEY_GAP, BY_COLUMNS);
    products[j] = coopMatMulAdd(own_queries[d], right, products[j]);
  }
  UNROLLED(e, ACROSS * LENGTH) {
    uint bits = MASK_TYPE == 0 ? 0u : mask_bits(score_row(e), e / LENGTH, column_of(e % LENGTH));
    scores[e] = score_of(products[e / LENGTH][e % LENGTH], bits);
  }
  if (MASK_TYPE != 0) share_desk();
  if (is_hidden(own_row, start + STEP - 1))
    UNROLLED(e, ACROSS * LENGTH)
      scores[e] = is_hidden(own_row + score_row(e), start + score_column(e)) ? -INFINITY : scores[e];
}

// If any score exceeds its row's peak by more than SLACK, updates all the peaks and rescales the sums and totals.
void raise_peaks() {
  bool passed = false;
  UNROLLED(e, ACROSS * LENGTH) passed = scores[e] - peaks[e % LENGTH] > SLACK ? true : passed;
  if (!subgroupAny(passed)) return;
  Sums spread;
  UNROLLED(i, LENGTH) spread[i] = peaks[i];
  UNROLLED(e, ACROSS * LENGTH) spread[e % LENGTH] = max(spread[e % LENGTH], scores[e]);
  put_on_desk(spread);
  share_desk();
  if (lane < FRAGMENT_M) {
    uint at = desk + lane * DESK_PITCH;
    vec4 row = read_desk(at);
    UNROLLED(j, FRAGMENT_N / 4 - 1) row = max(row, read_desk(at + j + 1));
    tiles[at].x = floatBitsToUint(max(max(row.x, row.y), max(row.z, row.w)));
  }
  share_desk();
  UNROLLED(i, LENGTH) {
    float peak = uintBitsToFloat(tiles[desk + row_of(i) * DESK_PITCH].x);
    spread[i] = weight(peaks[i], peak);
    peaks[i] = peak;
  }
  share_desk();
  totals = totals * spread;
  UNROLLED(n, WIDE) sums[n] = sums[n] * spread;
}

// Turns the scores into softmax weights, and adds the weights times the step's values to the sums.
void add_values(int line) {
  Left weights[ACROSS];
  UNROLLED(e, ACROSS * LENGTH) scores[e] = weight(scores[e], peaks[e % LENGTH]);
  UNROLLED(n, ACROSS) weights[n] = Left(ELEMENT(0.0));
  if (DIRECT) UNROLLED(e, ACROSS * LENGTH) weights[e / LENGTH][e % LENGTH] = ELEMENT(scores[e]);
  if (!alike) [[dont_unroll]] for (int turn = 0; turn < ACROSS; turn++) {
    Sums wide = Sums(0.0);
    UNROLLED(e, ACROSS * LENGTH) wide[e % LENGTH] = e / LENGTH == turn ? scores[e] : wide[e % LENGTH];
    put_on_desk(wide);
    Left narrow = left_from_desk();
    UNROLLED(n, ACROSS) if (n == turn) weights[n] = narrow;
  }
  UNROLLED(n, ACROSS * WIDE) {
    int j = n / WIDE, w = n % WIDE;
    Right right;
    coopMatLoad(right, tiles, VALUES + (line + j * FRAGMENT_N) * VALUE_GAP + w * FRAGMENT_N / 8, VALUE_GAP, BY_ROWS);
    sums[w] = coopMatMulAdd(weights[j], right, sums[w]);
  }
  UNROLLED(n, ACROSS) totals = coopMatMulAdd(weights[n], Right(ELEMENT(1.0)), totals);
}

void main() {
  lane = gl_SubgroupInvocationID;
  desk = DESKS + gl_SubgroupID * DESK;
  if (!locate_job()) return;  // uniform across the workgroup
  own_row = first_row + int(gl_SubgroupID) * FRAGMENT_M;
  begin();
  UNROLLED(n, WIDE) sums[n] = Sums(0.0);
  totals = Sums(0.0);
  UNROLLED(i, LENGTH) peaks[i] = LOWEST;
  int own_end = own_row >= queries ? 0 : CAUSAL ? min(end_key, own_row + FRAGMENT_M) : end_key;
  [[dont_unroll]] for (int start = first_key; start < end_key; start += KEYS) {
    swap_tile(start + KEYS);
    [[dont_unroll]] for (int line = 0; line < min(KEYS, own_end - start); line += STEP) {
      find_scores(start + line, line);
      raise_peaks();
      add_values(line);
    }
  }
  if (first_key >= end_key) barrier();  // the desks reuse the memory of the queries
  finish();
}
