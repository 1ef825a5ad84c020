// Combines two index tensors into one of int32: target[p] = first[p] * steps.x + second[p] * steps.y, or -1 if either
// index is out of range. The three tensors of indexing.glsl are target, first and second.
#version 460
#include "include/common.glsl"

layout(constant_id = 1) const int FIRST = 8;
layout(constant_id = 2) const int SECOND = 8;

layout(push_constant) uniform Arguments {
  Source first, second;
  Target target, fault;
  Divisor sizes[3];
  ivec2 bounds, steps;
  int strides[12];
  uint count;
};

#include "data/indexing.glsl"

void main() {
  if (item_index() >= count) return;
  ivec3 at = locate(item_index(), 1);
  int a = position_at(Address(first), at.y, FIRST, bounds.x), b = position_at(Address(second), at.z, SECOND, bounds.y);
  store(advance(Address(target), at.x, 4), 4, uvec4(a < 0 || b < 0 ? -1 : a * steps.x + b * steps.y));
}
