// A subgroup's fragments, and its "desk": the scratch area in shared memory through which it rearranges them.
//
// Unless a fragment's layout is KNOWN, `probe` discovers it from a fragment whose elements are their own positions.
// Each invocation holds LENGTH elements of a fragment. The first STRIPS invocations also each own a "strip" of eight
// adjacent elements on the desk.

#include "include/fragment_layout.glsl"

const int STRIPS = FRAGMENT_M * FRAGMENT_N / 8;

uint desk, lane;
uint places[LENGTH];  // the row-major position of each element that this invocation holds
bool alike;  // Sums and Left have the same layout, so converting one to the other needs no shared memory

int row_of(int i) { return KNOWN ? lane_row(i / LANE_COLUMNS) : int(places[i] / FRAGMENT_N); }
int column_of(int i) { return KNOWN ? lane_column(i % LANE_COLUMNS) : int(places[i] % FRAGMENT_N); }
int strip_row() { return int(lane % STRIPS / (FRAGMENT_N / 8)); }
int strip_column() { return int(lane % (FRAGMENT_N / 8) * 8); }
uint strip_at() { return desk + strip_row() * DESK_PITCH + strip_column() / 4; }
vec4 read_desk(uint at) { return uintBitsToFloat(tiles[at]); }

// Makes writes to the desk visible to the subgroup. Lavapipe treats subgroupBarrier as a workgroup barrier, and this is
// called in branches that not all subgroups take, so LOCKSTEP uses only a memory barrier.
void share_desk() {
  if (LOCKSTEP) subgroupMemoryBarrierShared();
  else subgroupBarrier();
}

void put_on_desk(Sums sums) { coopMatStore(sums, tiles, desk, DESK_PITCH, BY_ROWS); }

// Rounds the sums on the desk to ELEMENT, and loads them as a left operand.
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

// Sets `places` and `alike`.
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
