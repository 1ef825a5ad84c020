// Prefix sums along rows, for inner = 1. Adjacent lanes load adjacent vectors. Vectors are aligned in memory, so with
// RAGGED a row's first and last vectors may reach into neighbouring rows, whose elements are ignored.

const int PARTS = LOADS, SPACING = 1;
#include "scan/lanes.glsl"

void main() {
  int lane = int(gl_LocalInvocationID.x % uint(LANES));
  uint walk = group_index() * uint(THREADS / LANES) + gl_LocalInvocationID.x / uint(LANES);
  bool live = walk < count;
  uint rest = live ? walk : 0u;
  int segment = split(rest, segments), start = int(rest) * length;
  uint skipped = RAGGED ? uint(start % VECTOR) : 0u, end = live ? skipped + uint(length) : 0u;
  start -= int(skipped);
  Address from = advance(Address(source), start, FROM_SIZE), to = advance(Address(target), start, TO_SIZE);
#define INSIDE(at, v) (RAGGED ? (at) + (v) >= skipped && (at) + (v) < end : (at) < end)

  Sum carried = SEEDED && live && segment > 0 ? seed(int(walk) - 1) : NOTHING, parts[PARTS], totals[PARTS];
  for (int step = 0; step < steps; step++) {
    uint first = uint(((segment * steps + step) * LOADS * LANES + lane) * VECTOR);
    uvec4 bits[LOADS];
    UNROLLED(i, LOADS) {
      uint at = first + i * LANES * VECTOR;
      bits[i] = load(advance(from, at < end ? int(at) : 0, FROM_SIZE), VECTOR * FROM_SIZE);
    }
    Sum sums[LOADS * VECTOR];
    UNROLLED(i, LOADS) {
      Sum sum;
      UNROLLED(v, VECTOR) {
        Sum x = INSIDE(first + i * LANES * VECTOR, v) ? term(bits[i], v) : NOTHING;
        sums[i * VECTOR + v] = sum = v == 0 ? x : add(sum, x);
      }
      parts[i] = sum;
    }
    scan_lanes(lane, parts, totals);
    Sum passed = NOTHING;
    UNROLLED(i, PARTS) {
      uint at = first + i * LANES * VECTOR;
      Sum before = add(carried, add(passed, parts[i]));
      passed = add(passed, totals[i]);
#ifdef HAS_TOTALS
      if (TOTALS) continue;
#endif
      uvec4 packed = uvec4(0);
      UNROLLED(v, VECTOR) set_item(packed, v, TO_SIZE, result(add(before, sums[i * VECTOR + v])));
      if (INSIDE(at, 0) && INSIDE(at, VECTOR - 1)) store(advance(to, int(at), TO_SIZE), VECTOR * TO_SIZE, packed);
      else if (RAGGED) {
        UNROLLED(v, VECTOR) if (INSIDE(at, v))
          store(advance(to, int(at) + v, TO_SIZE), TO_SIZE, item_of(packed, v, TO_SIZE));
      }
    }
    carried = add(carried, passed);
  }
#ifdef HAS_TOTALS
  if (TOTALS && live && lane == 0) store_total(int(walk), carried);
#endif
}
