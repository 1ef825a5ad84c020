// Loads the operands of cooperative.glsl through registers into shared memory, and stores its results.

uvec4 held_keys[KEY_SHARE], held_values[VALUE_SHARE], held_mask[MASK_SHARE];

FETCHER(mask, 16 / MASK_SIZE, MASK_VECTOR, MASK_SIZE, queries, end_key, mask_pitch, MASK_STEP)

// Returns the row and column of chunk `i` of invocation `self`, in a team of `team`. Rows past the last repeat it.
ivec2 chunk_of(uint self, int team, int i, int rows, int line) {
  uvec2 at = uvec2(self / line + i * (team / line), self % line);
  if (team % line != 0) at = uvec2((self + i * team) / line, (self + i * team) % line);
  return ivec2((i + 1) * team > rows * line ? min(at.x, uint(rows - 1)) : at.x, at.y);
}

ivec2 tile_chunk(int i, int rows, int line) {
  return chunk_of(gl_SubgroupID * SUBGROUP + lane, THREADS, i, rows, line);
}

// Loads the keys and values of the tile at key `start` into registers.
void fetch_tile(int start) {
  UNROLLED(i, KEY_SHARE) {
    ivec2 at = tile_chunk(i, KEYS, KEY_LINE);
    held_keys[i] = fetch_key(start + at.x, 8 * at.y);
  }
  UNROLLED(i, VALUE_SHARE) {
    ivec2 at = tile_chunk(i, KEYS, VALUE_LINE);
    held_values[i] = fetch_value(start + at.x, first_column + 8 * at.y);
  }
}

// Moves the tile from registers to shared memory, and fetches the tile at key `next`.
void swap_tile(int next) {
  barrier();
  UNROLLED(i, KEY_SHARE) {
    ivec2 at = tile_chunk(i, KEYS, KEY_LINE);
    tiles[at.x * KEY_GAP + at.y] = held_keys[i];
  }
  UNROLLED(i, VALUE_SHARE) {
    ivec2 at = tile_chunk(i, KEYS, VALUE_LINE);
    tiles[VALUES + at.x * VALUE_GAP + at.y] = held_values[i];
  }
  fetch_tile(next);  // even past the end, since a branch would make a driver copy the registers
  barrier();
}

void fetch_mask_step(int start) {
  UNROLLED(i, MASK_SHARE) {
    ivec2 at = chunk_of(lane, SUBGROUP, i, OWN_ROWS, MASK_LINE);
    held_mask[i] = fetch_mask(own_row + at.x, start + 16 / MASK_SIZE * at.y);
  }
}

// Moves a step's mask from registers to the desk, and fetches the mask of the step at key `next`.
void swap_mask(int next) {
  UNROLLED(i, MASK_SHARE) {
    ivec2 at = chunk_of(lane, SUBGROUP, i, OWN_ROWS, MASK_LINE);
    tiles[desk + at.x * MASK_GAP + at.y] = held_mask[i];
  }
  fetch_mask_step(next);
  share_desk();
}

// Reads one mask element from the desk, at (row, column) of the step's fragment number `across`.
uint mask_bits(int row, int across, int column) {
  uint first = uint(across * FRAGMENT_N * MASK_SIZE), byte = uint(column * MASK_SIZE) + first % 16;
  uint word = tiles[desk + row * MASK_GAP + byte / 16 + first / 16][byte / 4 % 4];
  return bitfieldExtract(word, int(byte % 4 * 8), 8 * MASK_SIZE);
}

// Issues the first loads, probes the fragment layout while they are in flight, and loads the queries as fragments.
void begin() {
  uvec4 held[QUERY_SHARE];
  UNROLLED(i, QUERY_SHARE) {
    ivec2 at = tile_chunk(i, ROWS, KEY_LINE);
    held[i] = fetch_query(first_row + at.x, 8 * at.y);
  }
  fetch_tile(first_key);
  if (MASK_TYPE != 0) fetch_mask_step(first_key);
  if (!KNOWN) probe();
  barrier();
  UNROLLED(i, QUERY_SHARE) {
    ivec2 at = tile_chunk(i, ROWS, KEY_LINE);
    tiles[at.x * KEY_GAP + at.y] = held[i];
  }
  barrier();
  int first = (own_row - first_row) * KEY_GAP + slice * DEEP * (FRAGMENT_N / 8);
  UNROLLED(n, DEEP * DOWN) {
    int at = first + n % DOWN * FRAGMENT_M * KEY_GAP + n / DOWN * (FRAGMENT_N / 8);
    coopMatLoad(own_queries[n], tiles, at, KEY_GAP, BY_ROWS);
  }
}

// Stores the normalised result, or the partial result if the keys are split.
void finish() {
  Sums factors[DOWN];
  UNROLLED(e, OWN) {
    float total = totals[e / LENGTH][first_of(e % LENGTH)];
    factors[e / LENGTH][e % LENGTH] = SPLITS > 1 ? 1.0 : normalizer(total);
    if (SPLITS > 1 && slice == 0 && column_of(e % LENGTH) == 0)
      store_peak(own_row + own_row_of(e), peaks[first_of(e)], total);
  }
  UNROLLED(n, WIDE * DOWN) sums[n] = sums[n] * factors[n % DOWN];
  [[dont_unroll]] for (int turn = 0; turn < WIDE * DOWN; turn++) {
    UNROLLED(n, WIDE * DOWN) if (n == turn) put_on_desk(sums[n]);
    share_desk();
    if (lane < STRIPS) {
      int row = own_row + turn % DOWN * FRAGMENT_M + strip_row();
      int column = first_column + (slice * WIDE + turn / DOWN) * FRAGMENT_N + strip_column();
      vec4 low = read_desk(strip_at()), high = read_desk(strip_at() + 1);
      if (SPLITS > 1) store_sums(row, column, low), store_sums(row, column + 4, high);
      else store_result(row, column, low, high);
    }
    share_desk();
  }
}
