// Attention with ordinary fp32 multiplies in registers. A team of LANES invocations shares OWN rows, and each takes
// every LANES-th key of a tile and every LANES-th vector of the result.
// Operands pass through shared memory in slabs, of 16 columns of the queries and keys or 16 rows of the values, so a
// head may have any size. Each slab loads while the previous one is multiplied.
#version 460
#define CHUNK 4
#include "attention/job.glsl"

layout(constant_id = 20) const int LANES = 16;

const int SLAB = 16, TEAMS = THREADS / LANES, OWN = ROWS / TEAMS, ACROSS = KEYS / LANES, WIDE = COLUMNS / 4 / LANES;
// Rows are an odd number of vectors apart, to avoid bank conflicts. The weights reuse the memory of queries and keys.
const int PITCH = SLAB / 4 + 1, WEIGHT_PITCH = KEYS / 4 + 1, OPERANDS = (ROWS + KEYS) * PITCH;
const int QUERY_SHARE = (ROWS * 4 + THREADS - 1) / THREADS, KEY_SHARE = (KEYS * 4 + THREADS - 1) / THREADS;
const int VALUE_SHARE = (COLUMNS * 4 + THREADS - 1) / THREADS;

shared vec4 tiles[OPERANDS > ROWS * WEIGHT_PITCH ? OPERANDS : ROWS * WEIGHT_PITCH];
shared vec4 values[COLUMNS * 4];
shared vec4 exchange[ROWS * LANES / 4];  // one value from each invocation for each of its rows

uvec4 held_queries[QUERY_SHARE], held_keys[KEY_SHARE], held_values[VALUE_SHARE];
float scores[OWN * ACROSS], peaks[OWN], totals[OWN];
vec4 sums[OWN * WIDE];
uint self, lane;

int own_row(int i) { return int(self / LANES) + i * TEAMS; }
uint own_chunk(int i) { return self + i * THREADS; }

void fetch_operands(int start, int depth) {
  int column = depth + int(self % 4 * 4);
  UNROLLED(i, QUERY_SHARE) held_queries[i] = fetch_query(first_row + int(own_chunk(i) / 4), column);
  UNROLLED(i, KEY_SHARE) held_keys[i] = fetch_key(start + int(own_chunk(i) / 4), column);
}

void fetch_values(int start) {
  UNROLLED(i, VALUE_SHARE) {
    uint row = own_chunk(i) / (COLUMNS / 4), column = own_chunk(i) % (COLUMNS / 4) * 4;
    held_values[i] = fetch_value(start + int(row), first_column + int(column));
  }
}

// Computes the masked scores for the tile of keys that begins at `start`.
void find_scores(int start) {
  UNROLLED(n, OWN * ACROSS) scores[n] = 0.0;
  [[dont_unroll]] for (int depth = 0; depth < DEPTH; depth += SLAB) {
    UNROLLED(i, QUERY_SHARE) if (own_chunk(i) < ROWS * 4)
      tiles[own_chunk(i) / 4 * PITCH + self % 4] = unpack4(held_queries[i], 0, TYPE);
    UNROLLED(i, KEY_SHARE) if (own_chunk(i) < KEYS * 4)
      tiles[(ROWS + own_chunk(i) / 4) * PITCH + self % 4] = unpack4(held_keys[i], 0, TYPE);
    barrier();
    bool last = depth + SLAB >= DEPTH;
    fetch_operands(last ? start + KEYS : start, last ? 0 : depth + SLAB);
    UNROLLED(d, SLAB / 4) UNROLLED(n, OWN * ACROSS) {
      vec4 q = tiles[own_row(n / ACROSS) * PITCH + d], k = tiles[(ROWS + lane + n % ACROSS * LANES) * PITCH + d];
      scores[n] = fma(q.w, k.w, fma(q.z, k.z, fma(q.y, k.y, fma(q.x, k.x, scores[n]))));
    }
    barrier();
  }
  UNROLLED(n, OWN * ACROSS) {
    int row = first_row + own_row(n / ACROSS), column = start + int(lane) + n % ACROSS * LANES;
    int at = min(row, queries - 1) * mask_pitch + min(column, keys - 1) * MASK_STEP;
    float score = score_of(scores[n], MASK_TYPE == 0 ? 0u : load(advance(mask_base, at, MASK_SIZE), MASK_SIZE).x);
    scores[n] = is_hidden(row, column) ? -INFINITY : score;
  }
}

// `offer` shares a value for row `i` with the team, and `offered` reads the values of four lanes.
void offer(int i, float number) { exchange[own_row(i) * (LANES / 4) + lane / 4][lane % 4] = number; }
vec4 offered(int i, int j) { return exchange[own_row(i) * (LANES / 4) + j]; }

// Updates each row's peak, rescales its sums and total, and writes the tile's softmax weights to shared memory.
void find_weights() {
  UNROLLED(i, OWN) {
    float peak = peaks[i];
    UNROLLED(j, ACROSS) peak = max(peak, scores[i * ACROSS + j]);
    offer(i, peak);
  }
  barrier();
  UNROLLED(i, OWN) {
    vec4 most = offered(i, 0);
    UNROLLED(j, LANES / 4 - 1) most = max(most, offered(i, j + 1));
    float peak = max(max(most.x, most.y), max(most.z, most.w)), fade = weight(peaks[i], peak);
    peaks[i] = peak;
    totals[i] *= fade;
    UNROLLED(j, WIDE) sums[i * WIDE + j] *= fade;
  }
  UNROLLED(n, OWN * ACROSS) {
    float share = weight(scores[n], peaks[n / ACROSS]);
    totals[n / ACROSS] += share;
    tiles[own_row(n / ACROSS) * WEIGHT_PITCH + lane / 4 + n % ACROSS * (LANES / 4)][lane % 4] = share;
  }
}

// Adds the weights times the tile's values to the sums.
void add_values(int start) {
  [[dont_unroll]] for (int done = 0; done < min(KEYS, end_key - start); done += SLAB) {
    UNROLLED(i, VALUE_SHARE) if (own_chunk(i) < COLUMNS * 4) values[own_chunk(i)] = unpack4(held_values[i], 0, TYPE);
    barrier();
    fetch_values(start + done + SLAB);
    UNROLLED(d, SLAB / 4) UNROLLED(n, OWN * WIDE) {
      vec4 shares = tiles[own_row(n / WIDE) * WEIGHT_PITCH + done / 4 + d];
      UNROLLED(i, 4) sums[n] += shares[i] * values[(4 * d + i) * (COLUMNS / 4) + lane + n % WIDE * LANES];
    }
    barrier();
  }
}

void main() {
  self = gl_LocalInvocationID.x;
  lane = self % LANES;
  if (!locate_job()) return;  // uniform across the workgroup
  fetch_operands(first_key, 0);
  fetch_values(first_key);
  UNROLLED(i, OWN) peaks[i] = LOWEST, totals[i] = 0.0;
  UNROLLED(n, OWN * WIDE) sums[n] = vec4(0);
  [[dont_unroll]] for (int start = first_key; start < end_key; start += KEYS) {
    find_scores(start);
    find_weights();
    add_values(start);
  }
  UNROLLED(i, OWN) offer(i, totals[i]);
  barrier();
  UNROLLED(i, OWN) {
    totals[i] = 0.0;
    UNROLLED(j, LANES / 4) totals[i] += dot(offered(i, j), vec4(1));
    if (SPLITS > 1 && lane == 0) store_peak(first_row + own_row(i), peaks[i], totals[i]);
  }
  UNROLLED(n, OWN * WIDE) {
    int row = first_row + own_row(n / WIDE), column = first_column + 4 * (int(lane) + n % WIDE * LANES);
    if (SPLITS > 1) store_sums(row, column, sums[n]);
    else store_result(row, column, sums[n] * normalizer(totals[n / WIDE]), vec4(0));
  }
}
