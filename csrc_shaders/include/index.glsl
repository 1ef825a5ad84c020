// Positions in the grid, and division without a divide instruction.

// The grid has a second axis because the first may end at 65,535 groups, and because a long launch is run a few rows at
// a time. So a shader must know nothing of the grid but this.
uint group_index() { return gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x; }
uint item_index() { return group_index() * uint(THREADS) + gl_LocalInvocationID.x; }

// A value and its multiplier, from `divisor` in plan/planner.py.
#define Divisor uvec2

// Divides `n`, which is below 2^31, in place and returns the remainder.
int split(inout uint n, Divisor by) {
  uint high, low, whole = n;
  umulExtended(n, by.y, high, low);
  n = (high + n) >> (findMSB(by.x - 1u) + 1);
  return int(whole - n * by.x);
}

// The same for a specialization constant, for which the driver finds the multiplier.
int split(inout uint n, int by) {
  uint remainder = n % uint(by);
  n /= uint(by);
  return int(remainder);
}
