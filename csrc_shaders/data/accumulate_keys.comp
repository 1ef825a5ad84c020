// Writes a record for each row that is to be added, ready for sorting: its offset in the target as the key, and its
// offset in the source. An index out of range gets the key -1.
// The three tensors of indexing.glsl are target, source and index.
#version 460
#include "include/common.glsl"

layout(constant_id = 1) const int INDEX = 8;  // the kind of index; see indexing.glsl

layout(push_constant) uniform Arguments {
  Source index;
  Target keys, origins, fault;
  Divisor sizes[3];
  int strides[12];
  uint count;
  int bound, step;
};

#include "data/indexing.glsl"

void main() {
  if (item_index() >= count) return;
  ivec3 at = locate(item_index(), 1);
  int position = position_at(Address(index), at.z, INDEX, bound);
  store(advance(Address(keys), int(item_index()), 4), 4, uvec4(position < 0 ? -1 : at.x + position * step));
  store(advance(Address(origins), int(item_index()), 4), 4, uvec4(at.y));
}
