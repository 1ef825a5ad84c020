// target[p + index[p] * step] = source[p], unless the index is out of range. The walk is over target, source and index.
// An invocation moves VECTOR elements that share an index and are adjacent on both sides.
//
// Two writers of an element that is not one word could each leave a part of it. So a first launch has each invocation
// sign for its place in a table of words, and in a second only the one whose number stayed there writes.
#version 460
#include "include/common.glsl"

const int DIRECT = 0, CLAIM = 1, CLAIMED = 2;

layout(constant_id = 1) const int SIZE = 4;  // bytes an element
layout(constant_id = 2) const int VECTOR = 1;
layout(constant_id = 3) const int INDEX = 8;
layout(constant_id = 4) const int PASS = DIRECT;

layout(push_constant) uniform Arguments {
  Source source, index, claims;
  Target target, fault;  // for CLAIM, the target is the table
  Divisor sizes[3];
  int strides[12];
  uint count;
  int bound, step;
};

#include "data/indexing.glsl"

void main() {
  uint item = item_index();
  if (item >= count) return;
  ivec3 at = locate(item, VECTOR);
  int position = position_at(Address(index), at.z, INDEX, bound), to = at.x + position * step;
  if (position < 0) return;
  if (PASS == CLAIM) {
    store(advance(Address(target), to / VECTOR, 4), 4, uvec4(item));
    return;
  }
  if (PASS == CLAIMED && load(advance(Address(claims), to / VECTOR, 4), 4).x != item) return;
  store(advance(Address(target), to, SIZE), VECTOR * SIZE, load(advance(Address(source), at.y, SIZE), VECTOR * SIZE));
}
