// Stores the sums of cooperative.glsl straight from their fragments, whose layout must be known. A lane's sums in one
// row are not adjacent there, so the loader shuffles B's rows until they are. A lane then has groups of GROUP adjacent
// columns, and stores each at once. B must have stride 1 along k, and the result's rows whole, aligned groups.

const int OWN_COLUMNS = OWN_N / ROW_LANES, WIDEST = 16 / OUT_SIZE;
const int GROUP = IS_MULTIPLE(OWN_COLUMNS, WIDEST) ? WIDEST : STRIP;
const int OWN_STRIPS = DIRECT ? OWN_COLUMNS / STRIP : 1, BAND_STRIPS = LANE_ROWS * OWN_STRIPS;

Column own_strips[OWN_STRIPS];
uvec4 operands[BAND_STRIPS];  // of the epilogue, loaded a whole row of fragments before they are needed

uint shuffled(uint row) {
  if (!DIRECT) return row;
  uint within = row % (ROW_LANES * GROUP), lane = within / RUN % ROW_LANES;
  return row - within + lane * GROUP + within / (ROW_LANES * RUN) * RUN + within % RUN;
}

// Returns the place of this lane's strip `i` in fragment row `band`.
Place own_place(Job job, int band, int i) {
  Place place = place_of(job, int(own_row) + band * FRAGMENT_M + lane_row(i / OWN_STRIPS), own_strips[i % OWN_STRIPS]);
  if (PARTIAL) place.at += job.part * batches * m * n;
  return place;
}

// Prepares to store a job.
void locate_direct(Job job) {
  int first = int(own_column + gl_SubgroupInvocationID % ROW_LANES * GROUP);
  UNROLLED(i, OWN_STRIPS)
    own_strips[i] = locate_column(job, first + i * STRIP / GROUP * ROW_LANES * GROUP + i * STRIP % GROUP);
  UNROLLED(i, BAND_STRIPS) operands[i] = operand_at(own_place(job, 0, i));
}

// Stores fragment row `band` of this subgroup.
void store_fragments(Job job, int band) {
  if (band >= DOWN) return;
  subgroupBarrier();  // only to keep the driver from moving loads down to their uses
  vec4 strips[BAND_STRIPS];
  UNROLLED(e, ACROSS * LENGTH) {
    int fragment = e / LENGTH, own = e % LENGTH, column = fragment * LANE_COLUMNS + own % LANE_COLUMNS;
    float sum = sums[band % DOWN * ACROSS + fragment][own];
    strips[own / LANE_COLUMNS * OWN_STRIPS + column / STRIP][column % STRIP] = sum;
  }
  uvec4 bits;
  UNROLLED(i, BAND_STRIPS) {
    int within = i % (GROUP / STRIP);
    uvec4 some = finished(own_place(job, band, i), strips[i], own_strips[i % OWN_STRIPS].preloaded, operands[i]);
    if (band + 1 < DOWN) operands[i] = operand_at(own_place(job, band + 1, i));
    if (within == 0) bits = some;
    else bits.zw = some.xy;
    if (within == GROUP / STRIP - 1) store_bits(own_place(job, band, i - within), GROUP * OUT_SIZE, bits);
  }
}

// Stores all the sums of a job. Call `locate_direct` first. The loop is written out for the reason in cooperative.glsl.
void store_direct(Job job) {
  store_fragments(job, 0);
  store_fragments(job, 1);
  store_fragments(job, 2);
  store_fragments(job, 3);
  store_fragments(job, 4);
  store_fragments(job, 5);
  store_fragments(job, 6);
}
