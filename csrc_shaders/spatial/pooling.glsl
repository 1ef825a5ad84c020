// The partial results of pool.comp and pool3d.comp, and how a team of invocations combines them.
const int SIZE = SIZE_OF(TYPE), TEAMS = THREADS / TEAM, APART = PLANAR ? 1 : TEAMS;
const uint NONE = ~0u, SIGN = 0x80000000u, CHAIN = 128;
// Store whole vectors here. RADV 26.1 crashes if a part of one is stored, and a mean then reads only the first word.
shared uvec4 found[TEAM > 1 ? THREADS : 1];

// Returns a key (high, low, tie-break) for a tap. As on the CPU, the greatest is the last NaN or the first maximum.
uvec3 key_of(uvec4 item, uint place) {
  if (!IS_FLOATING(TYPE)) return uvec3(widen_integer(item, TYPE).yx ^ uvec2(SIGN, 0), ~place);
  uint bits = TYPE == FLOAT32 ? item.x : item.x << 16, size = bits & ~SIGN;
  if (size > (TYPE == FLOAT16 ? 0x7C000000u : 0x7F800000u)) return uvec3(NONE, 0, place);
  return uvec3(bits >= SIGN ? SIGN - size : SIGN + size, 0, ~place);
}

// Combines two partial results: keys for a maximum, or for a mean, sums in the first word.
uvec3 joined(uvec3 a, uvec3 b) {
  if (!MAXIMUM) return uvec3(floatBitsToUint(uintBitsToFloat(a.x) + uintBitsToFloat(b.x)), 0, 0);
  return (a.x != b.x ? a.x > b.x : a.y != b.y ? a.y > b.y : a.z > b.z) ? a : b;
}

uvec4 lowest() {
  if (IS_FLOATING(TYPE)) return narrow_float(-INFINITY, TYPE);
  uint top_bit = 1u << (8 * SIZE - 1 & 31);
  return KIND_OF(TYPE) != SIGNED ? uvec4(0) : SIZE == 8 ? uvec4(0, top_bit, 0, 0) : uvec4(top_bit, 0, 0, 0);
}

// Gathers the team's `pools[i]` in its member 0. `id` and `member` are the invocation's numbers in the workgroup and team.
#define GATHER(i)                                                                             \
  if (TEAM > 1 && i < VECTOR) {                                                               \
    for (uint half_team = TEAM / 2; half_team > 0; half_team /= 2) {                          \
      if (member >= half_team && member < 2 * half_team) found[id] = uvec4(pools[i], 0);      \
      barrier();                                                                              \
      if (member < half_team) pools[i] = joined(pools[i], found[id + half_team * APART].xyz); \
    }                                                                                         \
    barrier();                                                                                \
  }
