// Counts the set elements in each chunk of a mask.
#version 460
#include "include/common.glsl"

layout(push_constant) uniform Arguments {
  Source mask;
  Target target;
  uint length, chunk, chunks;
};

#include "mask/chunks.glsl"

void main() {
  if (group_index() >= chunks) return;
  uint first = group_index() * chunk + gl_LocalInvocationID.x * uint(OWN), count = 0u, total;
  for (uint tile = 0u; tile < chunk; tile += uint(TILE)) count += uint(bitCount(mask_bits(first + tile)));
  sum_before(count, total);
  if (gl_LocalInvocationID.x == 0u) store(advance(Address(target), int(group_index()), 4), 4, uvec4(total));
}
