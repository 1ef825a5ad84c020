// Scatters: target[p + index[p] * step] = source[p], unless the index is out of range.
// The three tensors of indexing.glsl are target, source and index. An invocation copies VECTOR elements that share an
// index and are adjacent in both the source and the target.
//
// With repeated indices, two writers of an element that is not exactly one word could each leave a part of it. Such
// elements take two launches. In CLAIM, each invocation writes its own number to its target's entry in a table of
// words. In CLAIMED, only the invocation whose number survived writes to the target.
#version 460
#include "include/common.glsl"

const int DIRECT = 0, CLAIM = 1, CLAIMED = 2;

layout(constant_id = 1) const int SIZE = 4;  // bytes per element
layout(constant_id = 2) const int VECTOR = 1;
layout(constant_id = 3) const int INDEX = 8;  // the kind of index; see indexing.glsl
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
