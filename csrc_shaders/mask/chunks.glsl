// Helpers for the shaders that walk a dense mask of bytes. A workgroup takes one chunk of it, a tile at a time, and an
// invocation takes OWN adjacent elements of each tile. The including file's push constants must have `mask`, `length`
// and `chunk`, which is a multiple of TILE.
#include "mask/bytes.glsl"

const int OWN = 8, TILE = THREADS * OWN;
const int TEAM = 16, TEAMS = THREADS / TEAM;
shared uint own_counts[THREADS], team_counts[TEAMS];

// Returns a bit for each of the OWN elements from `first` that is inside the mask and set.
uint mask_bits(uint first) {
  if (first >= length) return 0u;
  uvec2 words = load(advance(Address(mask), int(first), 1), OWN).xy;
  return (nonzero_bytes(words.x) | nonzero_bytes(words.y) << 4) & (1u << min(length - first, uint(OWN))) - 1u;
}

// Returns the sum of `count` over the earlier invocations of the workgroup, and sets `total` to its sum over all.
// Every invocation must call it. Each array is read between the two barriers that separate its writes, so calls may
// follow one another directly.
uint sum_before(uint count, out uint total) {
  int self = int(gl_LocalInvocationID.x), team = self / TEAM, member = self - team * TEAM;
  own_counts[self] = count;
  barrier();
  uint before = 0u;
  UNROLLED(i, TEAM - 1) before += i < member ? own_counts[team * TEAM + i] : 0u;
  if (member == TEAM - 1) team_counts[team] = before + count;
  barrier();
  total = 0u;
  UNROLLED(i, TEAMS) {
    before += i < team ? team_counts[i] : 0u;
    total += team_counts[i];
  }
  return before;
}

// Returns the sum of the first `chunks` of the chunks' counts. Every invocation must call it.
uint sum_of_counts(Address counts, uint chunks) {
  uint own = 0u, total;
  for (uint i = gl_LocalInvocationID.x; i < chunks; i += uint(THREADS)) own += load(advance(counts, int(i), 4), 4).x;
  sum_before(own, total);
  return total;
}
