// Fills a strided tensor with one bit pattern. Dimensions are as in copy.glsl.
#version 460
#include "include/common.glsl"
#include "include/slices.glsl"

layout(constant_id = 1) const int SIZE = 4;  // bytes per element
layout(constant_id = 2) const int RANK = 1;
layout(constant_id = 3) const int VECTOR = 1;

layout(push_constant) uniform Arguments {
  Target target;
  uvec4 pattern;
  Divisor sizes[6];
  int target_strides[6];
  uint count;
};

void main() {
  uint rest = item_index();
  if (rest >= count) return;
  int to = slice_start(rest).x;
  UNROLLED(dim, RANK) to += (dim == RANK - 1 ? int(rest) : split(rest, sizes[dim])) * target_strides[dim];
  store(advance(Address(target), to, SIZE), VECTOR * SIZE, pattern);
}
