// Stores the sums of cooperative.glsl. A fragment's layout is opaque, so a band at a time goes through shared memory,
// where the slices are added and each invocation takes strips.

const int STRIPS = BAND_N / STRIP, ROWS_A_PASS = SLICES * SUBGROUP / STRIPS;
const int PASSES = (FRAGMENT_M + ROWS_A_PASS - 1) / ROWS_A_PASS;
const bool HALVED = BAND_N < OWN_N;

uint own_strip() { return self % STRIPS; }
uint own_strip_row() { return self % (SLICES * SUBGROUP) / STRIPS; }

void share_bands() {
  if (SLICES == 1) subgroupBarrier();
  else barrier();
}

// `first` is the first fragment across that the bands hold.
void locate_bands(Job job, int first) { locate_strip(job, int(own_column + own_strip() * STRIP) + first * FRAGMENT_N); }

void store_band(Job job, int band, int first) {
  if (band >= DOWN) return;
  UNROLLED(j, BAND_N / FRAGMENT_N) {
    uint at = gl_SubgroupID * BAND + j * FRAGMENT_N / 4;
    coopMatStore(sums[band % DOWN * ACROSS + first + j], tiles, at, SUMS_PITCH, BY_ROWS);
  }
  share_bands();
  vec4 totals[PASSES];
  UNROLLED(pass, PASSES) UNROLLED(s, SLICES) {
    uint row = own_strip_row() % FRAGMENT_M + pass * ROWS_A_PASS;
    vec4 some = uintBitsToFloat(tiles[(gl_SubgroupID - slice + s) * BAND + row * SUMS_PITCH + own_strip()]);
    totals[pass] = s == 0 ? some : totals[pass] + some;
  }
  if (band + 1 < DOWN || (HALVED && first == 0)) share_bands();
  UNROLLED(pass, PASSES) if (ROWS_A_PASS <= FRAGMENT_M || own_strip_row() < FRAGMENT_M) {
    int row = int(own_row + own_strip_row()) + band * FRAGMENT_M + pass * ROWS_A_PASS;
    store_strip(job, row, totals[pass]);
  }
}

void store_column_of_bands(Job job, int first) {
  store_band(job, 0, first);
  store_band(job, 1, first);
  store_band(job, 2, first);
  store_band(job, 3, first);
  store_band(job, 4, first);
  store_band(job, 5, first);
  store_band(job, 6, first);
}

// Call `locate_bands(job, 0)` first.
void store_bands(Job job) {
  store_column_of_bands(job, 0);
  if (HALVED) {
    locate_bands(job, ACROSS / 2);
    store_column_of_bands(job, ACROSS / 2);
  }
}
