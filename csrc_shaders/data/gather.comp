// Gathers: target[p] = source[p + index[p] * step], or NaN or zero where the index is out of range.
// The three tensors of indexing.glsl are target, source and index. An invocation writes VECTOR adjacent elements. With
// ROWS, those elements share an index and are read in one load.
#version 460
#include "include/common.glsl"

layout(constant_id = 1) const int SIZE = 4;  // bytes per element
layout(constant_id = 2) const int VECTOR = 1;
layout(constant_id = 3) const bool ROWS = false;
layout(constant_id = 4) const int INDEX = 8;  // the kind of index; see indexing.glsl
layout(constant_id = 5) const bool FLOATING = false;  // all one bits make a NaN

layout(push_constant) uniform Arguments {
  Source source, index;
  Target target, fault;
  Divisor sizes[3];
  int strides[12];
  uint count;
  int bound, step;
};

#include "data/indexing.glsl"

uvec4 fetch(ivec3 at, int bytes) {
  int position = position_at(Address(index), at.z, INDEX, bound);
  uvec4 bits = load(advance(Address(source), at.y + max(position, 0) * step, SIZE), bytes);
  return position < 0 ? item_of(uvec4(FLOATING ? ~0u : 0u), 0, bytes) : bits;
}

void main() {
  if (item_index() >= count) return;
  ivec3 at = locate(item_index(), VECTOR);
  uvec4 bits = uvec4(0);
  if (ROWS) bits = fetch(at, VECTOR * SIZE);
  else UNROLLED(i, VECTOR) set_item(bits, i, SIZE, fetch(at + i * ivec3(0, strides[1], strides[2]), SIZE));
  store(advance(Address(target), at.x, SIZE), VECTOR * SIZE, bits);
}
