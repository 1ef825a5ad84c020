// Stores the sums of cooperative.glsl. They go through shared memory, which needs no known layout, one "band"
// of FRAGMENT_M x BAND_N at a time. There the slices are added, and each invocation takes strips (see core.glsl).

const int STRIPS = BAND_N / STRIP, ROWS_A_PASS = DIRECT ? FRAGMENT_M : SLICES * SUBGROUP / STRIPS;
const int PASSES = (FRAGMENT_M + ROWS_A_PASS - 1) / ROWS_A_PASS;
const int BAND_FRAGMENTS = BAND_N / FRAGMENT_N;

uint own_strip() { return self % STRIPS; }
uint own_strip_row() { return self % (SLICES * SUBGROUP) / STRIPS; }
int row_in_tile(int band, int pass) { return int(own_row + own_strip_row()) + band * FRAGMENT_M + pass * ROWS_A_PASS; }

uvec4 ahead[PASSES];  // an operand of the epilogue, loaded a whole band before it is needed

// Makes the bands in shared memory visible to every invocation that reads them.
void share_bands() {
  if (SLICES == 1) subgroupBarrier();
  else barrier();
}

// Prepares to store the bands that start at this subgroup's fragment column `first`.
void locate_bands(Job job, int first) {
  locate_strip(job, int(own_column + own_strip() * STRIP) + first * FRAGMENT_N);
  UNROLLED(pass, PASSES) ahead[pass] = fetch_strip(job, row_in_tile(0, pass));
}

// Stores this subgroup's band number `index`. They are counted down each column of bands in turn.
void store_band(Job job, int index) {
  int band = index % DOWN, first = index / DOWN * BAND_FRAGMENTS;
  if (first >= ACROSS) return;
  if (band == 0 && first > 0) locate_bands(job, first);
  UNROLLED(j, BAND_FRAGMENTS) {
    uint at = gl_SubgroupID * BAND + j * FRAGMENT_N / 4;
    coopMatStore(sums[band * ACROSS + first % ACROSS + j], tiles, at, SUMS_PITCH, BY_ROWS);
  }
  share_bands();
  vec4 totals[PASSES];
  UNROLLED(pass, PASSES) UNROLLED(s, SLICES) {
    uint row = own_strip_row() % FRAGMENT_M + pass * ROWS_A_PASS;
    vec4 some = uintBitsToFloat(tiles[(gl_SubgroupID - slice + s) * BAND + row * SUMS_PITCH + own_strip()]);
    totals[pass] = s == 0 ? some : totals[pass] + some;
  }
  if (band + 1 < DOWN || first + BAND_FRAGMENTS < ACROSS) share_bands();
  UNROLLED(pass, PASSES) if (ROWS_A_PASS <= FRAGMENT_M || own_strip_row() < FRAGMENT_M) {
    store_strip(job, row_in_tile(band, pass), totals[pass], ahead[pass]);
    if (band + 1 < DOWN) ahead[pass] = fetch_strip(job, row_in_tile(band + 1, pass));
  }
}

// Stores all the sums of a job. Call `locate_bands(job, 0)` first. The loop is written out because it holds barriers;
// see cooperative.glsl. Mesa compiles every call, even one that does nothing, so there are no more than a tile can need.
void store_bands(Job job) {
  store_band(job, 0);
  store_band(job, 1);
  store_band(job, 2);
  store_band(job, 3);
  store_band(job, 4);
  store_band(job, 5);
  store_band(job, 6);
  store_band(job, 7);
  store_band(job, 8);
}
