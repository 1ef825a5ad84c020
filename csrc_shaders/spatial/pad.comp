// Pads and crops a tensor of any type. The target is dense, and dimension 0 is its fastest. An invocation writes VECTOR
// adjacent elements, and the target's size in dimension 0 counts whole vectors.
#version 460
#include "include/common.glsl"

const int CONSTANT = 0, REFLECT = 1, REPLICATE = 2, CIRCULAR = 3;

layout(constant_id = 1) const int SIZE = 4;
layout(constant_id = 2) const int RANK = 1;
layout(constant_id = 3) const int VECTOR = 1;
layout(constant_id = 4) const int MODE = CONSTANT;
layout(constant_id = 5) const bool GATHER = false;  // load elements one by one: strided, unaligned or partly padding

layout(push_constant) uniform Arguments {
  Source source;
  Target target;
  uvec4 pattern;  // the constant, repeated
  Divisor out_sizes[4];
  int sizes[5], strides[5], before[5];
  uint count;
};

// Returns the source offset for a target position along `dim`. Clears `inside` if the position is in constant padding.
int offset(int position, int dim, inout bool inside) {
  int at = position - before[dim], last = sizes[dim] - 1;
  if (MODE == CONSTANT) inside = inside && uint(at) <= uint(last);
  if (MODE == REFLECT) at = last - abs(last - abs(at));
  if (MODE == CIRCULAR) at += at < 0 ? last + 1 : at > last ? -last - 1 : 0;
  return clamp(at, 0, dim == 0 && !GATHER ? last + 1 - VECTOR : last) * strides[dim];
}

void main() {
  uint rest = item_index();
  if (rest >= count) return;
  int from = 0, first = 0;
  bool inside = true;
  UNROLLED(dim, RANK) {
    int position = dim == RANK - 1 ? int(rest) : split(rest, out_sizes[dim & 3]);
    if (dim == 0) first = position * VECTOR;
    else from += offset(position, dim, inside);
  }
  uvec4 result = uvec4(0);
  UNROLLED(i, GATHER ? VECTOR : 1) {
    bool wanted = inside;
    Address at = advance(Address(source), from + offset(first + i, 0, wanted), SIZE);
    uvec4 bits = load(at, GATHER ? SIZE : VECTOR * SIZE);
    if (GATHER) set_item(result, i, SIZE, wanted ? bits : item_of(pattern, 0, SIZE));
    else result = wanted ? bits : pattern;
  }
  store(advance(Address(target), int(item_index()) * VECTOR, SIZE), VECTOR * SIZE, result);
}
