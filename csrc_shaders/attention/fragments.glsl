// A subgroup's fragments, and its desk: the shared memory through which it rearranges them.
//
// A fragment's layout is the driver's secret, so `probe` loads one whose elements are their own positions. Each
// invocation has LENGTH sums of a fragment, and the first STRIPS invocations also own eight adjacent ones on the desk.

#define Sums coopmat<float, gl_ScopeSubgroup, FRAGMENT_M, FRAGMENT_N, gl_MatrixUseAccumulator>
#define Left coopmat<ELEMENT, gl_ScopeSubgroup, FRAGMENT_M, FRAGMENT_N, gl_MatrixUseA>
#define Right coopmat<ELEMENT, gl_ScopeSubgroup, FRAGMENT_N, FRAGMENT_N, gl_MatrixUseB>
#define BY_ROWS gl_CooperativeMatrixLayoutRowMajor
#define BY_COLUMNS gl_CooperativeMatrixLayoutColumnMajor

const int LENGTH = FRAGMENT_M * FRAGMENT_N / SUBGROUP, STRIPS = FRAGMENT_M * FRAGMENT_N / 8;

uint desk, lane;
uint places[LENGTH];
bool alike;  // sums and left operands have one layout, so that one becomes the other within registers

int row_of(int i) { return int(places[i] / FRAGMENT_N); }
int column_of(int i) { return int(places[i] % FRAGMENT_N); }
int strip_row() { return int(lane % STRIPS / (FRAGMENT_N / 8)); }
int strip_column() { return int(lane % (FRAGMENT_N / 8) * 8); }
uint strip_at() { return desk + strip_row() * DESK_PITCH + strip_column() / 4; }
vec4 read_desk(uint at) { return uintBitsToFloat(tiles[at]); }

// Lavapipe counts a subgroup's barrier as one of the workgroup, and these are in branches that not all subgroups take.
void share_desk() {
  if (LOCKSTEP) subgroupMemoryBarrierShared();
  else subgroupBarrier();
}

void put_on_desk(Sums sums) { coopMatStore(sums, tiles, desk, DESK_PITCH, BY_ROWS); }

// Rounds the sums on the desk.
Left left_from_desk() {
  share_desk();
  uvec4 strip = pack(read_desk(strip_at()), read_desk(strip_at() + 1), TYPE);
  share_desk();
  if (lane < STRIPS) tiles[desk + lane] = strip;
  share_desk();
  Left left;
  coopMatLoad(left, tiles, desk, FRAGMENT_N / 8, BY_ROWS);
  share_desk();
  return left;
}

void probe() {
  if (lane < STRIPS) {
    tiles[strip_at()] = floatBitsToUint(float(8 * lane) + vec4(0, 1, 2, 3));
    tiles[strip_at() + 1] = floatBitsToUint(float(8 * lane) + vec4(4, 5, 6, 7));
  }
  share_desk();
  Sums positions;
  coopMatLoad(positions, tiles, desk, DESK_PITCH, BY_ROWS);
  UNROLLED(i, LENGTH) places[i] = uint(positions[i]);
  alike = false;
  if (DIRECT) {
    Left left = left_from_desk();
    bool same = left.length() == LENGTH;
    UNROLLED(i, LENGTH) if (float(left[i]) != positions[i]) same = false;
    alike = subgroupAll(same);
  }
}
