// Prefix sums down columns, for inner > 1. A walk takes VECTOR adjacent columns, and each lane LOADS adjacent rows.

const int PARTS = VECTOR, SPACING = THREADS / LANES;
#include "scan/lanes.glsl"

void main() {
  int lane = int(gl_LocalInvocationID.x / uint(SPACING));
  uint walk = group_index() * uint(SPACING) + gl_LocalInvocationID.x % uint(SPACING);
  bool live = walk < count;
  uint rest = live ? walk : 0u;
  int inner = int(columns.x) * VECTOR, column = split(rest, columns) * VECTOR, segment = split(rest, segments);
  int start = int(rest) * length * inner + column;
  Address from = advance(Address(source), start, FROM_SIZE), to = advance(Address(target), start, TO_SIZE);
  uint end = live ? uint(length) : 0u;

  Sum carried[PARTS], parts[PARTS], totals[PARTS];
  UNROLLED(v, VECTOR) carried[v] = SEEDED && live && segment > 0 ? seed(int(walk) * VECTOR - inner + v) : NOTHING;
  for (int step = 0; step < steps; step++) {
    uint first = uint(((segment * steps + step) * LANES + lane) * LOADS);
    uvec4 bits[LOADS];
    UNROLLED(i, LOADS)
      bits[i] = load(advance(from, first + i < end ? int(first + i) * inner : 0, FROM_SIZE), VECTOR * FROM_SIZE);
    Sum sums[LOADS * VECTOR];
    UNROLLED(i, LOADS) UNROLLED(v, VECTOR) {
      Sum x = first + i < end ? term(bits[i], v) : NOTHING;
      sums[i * VECTOR + v] = parts[v] = i == 0 ? x : add(parts[v], x);
    }
    scan_lanes(lane, parts, totals);
    UNROLLED(v, VECTOR) parts[v] = LANES == 1 ? carried[v] : add(carried[v], parts[v]);
    UNROLLED(i, LOADS) {
#ifdef HAS_TOTALS
      if (TOTALS) continue;
#endif
      uvec4 packed = uvec4(0);
      UNROLLED(v, VECTOR) set_item(packed, v, TO_SIZE, result(add(parts[v], sums[i * VECTOR + v])));
      if (first + i < end) store(advance(to, int(first + i) * inner, TO_SIZE), VECTOR * TO_SIZE, packed);
    }
    UNROLLED(v, VECTOR) carried[v] = add(carried[v], totals[v]);
  }
#ifdef HAS_TOTALS
  UNROLLED(v, VECTOR) if (TOTALS && live && lane == 0) store_total(int(walk) * VECTOR + v, carried[v]);
#endif
}
