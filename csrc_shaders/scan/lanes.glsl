// Prefix sums across the LANES invocations of a walk, which are SPACING apart in the workgroup.
// It uses shared memory and no subgroup operations, so that every device adds in the same order.
// The including file defines SPACING, and PARTS, the number of independent sums.

const int WORDS = IS_WIDE ? 2 : 1;
shared uint exchange[LANES == 1 ? 1 : 2 * PARTS * WORDS * THREADS];

// Replaces each part by its sum over the earlier lanes, and sets `totals` to the sums over all lanes. Every invocation
// of the workgroup must call it.
void scan_lanes(int lane, inout Sum parts[PARTS], out Sum totals[PARTS]) {
  if (LANES == 1) {
    UNROLLED(p, PARTS) {
      totals[p] = parts[p];
      parts[p] = NOTHING;
    }
    return;
  }
  int self = int(gl_LocalInvocationID.x);
#define SLOT(p, thread) (((round & 1) * PARTS + (p)) * WORDS * THREADS + (thread))
#define READ(p, thread) Sum(exchange[SLOT(p, thread)], IS_WIDE ? exchange[SLOT(p, thread) + (WORDS - 1) * THREADS] : 0u)
  UNROLLED(round, findMSB(LANES) + 1) {
    UNROLLED(p, PARTS) UNROLLED(word, WORDS) exchange[SLOT(p, self) + word * THREADS] = parts[p][word];
    barrier();
    int distance = 1 << round;
    UNROLLED(p, PARTS) {
      if (distance < LANES) {
        Sum earlier = READ(p, lane >= distance ? self - distance * SPACING : self);
        parts[p] = lane >= distance ? add(earlier, parts[p]) : parts[p];
      } else {
        Sum earlier = READ(p, lane > 0 ? self - SPACING : self);
        parts[p] = lane > 0 ? earlier : NOTHING;
        totals[p] = READ(p, self + (LANES - 1 - lane) * SPACING);
      }
    }
  }
  barrier();
}
