// Checks that a driver lays out its accumulators and left operands as include/fragment_layout.glsl says. One subgroup
// loads a fragment of each kind whose elements are their own positions. Each lane stores 1 if it holds what it should.
#version 460
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require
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
  coopmat<float, gl_ScopeSubgroup, FRAGMENT_M, FRAGMENT_N, gl_MatrixUseAccumulator> sums;
  coopmat<float16_t, gl_ScopeSubgroup, FRAGMENT_M, FRAGMENT_N, gl_MatrixUseA> left;
  coopMatLoad(sums, positions, 0, FRAGMENT_N / 4, gl_CooperativeMatrixLayoutRowMajor);
  coopMatLoad(left, positions, QUADS, FRAGMENT_N / 8, gl_CooperativeMatrixLayoutRowMajor);
  bool right = sums.length() == LENGTH && left.length() == LENGTH;
  if (right) UNROLLED(e, LENGTH) {
    float expected = float(lane_row(e / LANE_COLUMNS) * FRAGMENT_N + lane_column(e % LANE_COLUMNS));
    if (sums[e] != expected || float(left[e]) != expected) right = false;
  }
  store(advance(Address(target), int(gl_SubgroupInvocationID), 4), 4, uvec4(right));
}
