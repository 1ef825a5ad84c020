// An invocation's position in the grid, and division without a divide instruction.

// The flat index of this workgroup, and of this invocation. Shaders must use the grid only through these two.
// The grid has a second axis because the first may be limited to 65,535 groups, and because a long launch is run a few
// rows at a time.
uint group_index() { return gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x; }
uint item_index() { return group_index() * uint(THREADS) + gl_LocalInvocationID.x; }

// Returns the low and high words of a * b. The full build avoids umulExtended, which MoltenVK turns into an unoptimised
// call.
uvec2 wide_product(uint a, uint b) {
#if PORTABLE
  uint high, low;
  umulExtended(a, b, high, low);
  return uvec2(low, high);
#else
  uint64_t product = uint64_t(a) * uint64_t(b);
  return uvec2(uint(product), uint(product >> 32));
#endif
}

// A divisor and its precomputed multiplier, from `divisor` in plan/planner.py.
#define Divisor uvec2

// Divides `n` in place and returns the remainder, which peels one dimension off a flat index. `n` must be below 2^31.
int split(inout uint n, Divisor by) {
  uint whole = n;
  n = (wide_product(n, by.y).y + n) >> (findMSB(by.x - 1u) + 1);
  return int(whole - n * by.x);
}

// As above, for a specialization constant, whose multiplier the driver computes.
int split(inout uint n, int by) {
  uint remainder = n % uint(by);
  n /= uint(by);
  return int(remainder);
}
