// Checks that a driver lays out its fragments as include/fragment_layout.glsl says. One subgroup loads a fragment of
// each kind whose elements are their own positions. Each lane stores 1 if it holds what it should.
#version 460
#define ELEMENT float16_t
#define FRAGMENT_K FRAGMENT_N
#include "include/fragment_types.glsl"
#include "include/common.glsl"

layout(push_constant) uniform Arguments { Target target; };

layout(constant_id = 1) const int SUBGROUP = 32;
layout(constant_id = 2) const int FRAGMENT_M = 16;
layout(constant_id = 3) const int FRAGMENT_N = 16;

#include "include/fragment_layout.glsl"

const int QUADS = FRAGMENT_M * FRAGMENT_N / 4;
shared uvec4 positions[QUADS + QUADS / 2];  // in fp32, and then in fp16

void main() {
  for (uint i = gl_SubgroupInvocationID; i < QUADS / 2; i += SUBGROUP) {
    vec4 first = float(8 * i) + vec4(0, 1, 2, 3);
    positions[2 * i] = floatBitsToUint(first);
    positions[2 * i + 1] = floatBitsToUint(first + 4.0);
    positions[QUADS + i] = pack(first, first + 4.0, FLOAT16);
  }
  barrier();
  Sums sums;
  Left left;
  Right right;
  coopMatLoad(sums, positions, 0, FRAGMENT_N / 4, BY_ROWS);
  coopMatLoad(left, positions, QUADS, FRAGMENT_N / 8, BY_ROWS);
  coopMatLoad(right, positions, QUADS, FRAGMENT_N / 8, BY_COLUMNS);
  bool agrees = sums.length() == LENGTH && left.length() == LENGTH && right.length() == LENGTH;
  if (agrees) UNROLLED(e, LENGTH) {
    float expected = float(lane_row(e / LANE_COLUMNS) * FRAGMENT_N + lane_column(e % LANE_COLUMNS));
    if (sums[e] != expected || float(left[e]) != expected || float(right[e]) != expected) agrees = false;
  }
  store(advance(Address(target), int(gl_SubgroupInvocationID), 4), 4, uvec4(agrees));
}
