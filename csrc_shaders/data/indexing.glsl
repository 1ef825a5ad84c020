// What the indexing shaders share. They walk three strided tensors at once, as ops/common/walk.py describes them in the
// push constants `sizes` and `strides`; dimension 0 is the fastest among invocations.
#include "include/fault.glsl"
#include "include/slices.glsl"

layout(constant_id = 80) const int RANK = 1;

// The kinds of index, as in ops/data/gather.py: a size in bytes, plus flags.
const int WRAPS = 0x100;   // a negative index counts from the end
const int FOLDED = 0x200;  // fold_indices.comp made it, and has reported its faults

// The offsets in each tensor, in elements, of an item that is `width` long in dimension 0.
ivec3 locate(uint item, int width) {
  ivec3 offsets = slice_start(item);
  UNROLLED(dim, RANK) {
    int position = (dim == RANK - 1 ? int(item) : split(item, sizes[dim % 3])) * (dim == 0 ? width : 1);
    offsets += position * ivec3(strides[3 * dim], strides[3 * dim + 1], strides[3 * dim + 2]);
  }
  return offsets;
}

// Element `offset` of `indices` as a position below `size`, or -1 if it is out of range.
int position_at(Address indices, int offset, int kind, int size) {
  uvec2 index = load(advance(indices, offset, SIZE_OF(kind)), SIZE_OF(kind)).xy;
  int position = int(index.x);
  uint sign = uint(position >> 31);
  if (SIZE_OF(kind) == 4) index.y = sign;
  if ((kind & WRAPS) != 0) position += position < 0 ? size : 0;
  if (index.y == sign && uint(position) < uint(size)) return position;
  if ((kind & FOLDED) == 0) report_index(Address(fault), index, size);
  return -1;
}
