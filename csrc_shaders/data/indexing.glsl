// Helpers for the indexing shaders, which iterate over three strided tensors at once. ops/common/walk.py describes the
// tensors in the push constants `sizes` and `strides`. Dimension 0 varies fastest across invocations.
#include "include/fault.glsl"
#include "include/slices.glsl"

layout(constant_id = 80) const int RANK = 1;

// The kind of an index tensor is its element size in bytes plus these flags, as in ops/data/gather.py.
const int WRAPS = 0x100;   // a negative index counts from the end
const int FOLDED = 0x200;  // from fold_indices.comp, which has already reported any index out of range

// Returns the offset in each tensor, in elements, of an item that is `width` elements long in dimension 0.
ivec3 locate(uint item, int width) {
  ivec3 offsets = slice_start(item);
  UNROLLED(dim, RANK) {
    int position = (dim == RANK - 1 ? int(item) : split(item, sizes[dim % 3])) * (dim == 0 ? width : 1);
    offsets += position * ivec3(strides[3 * dim], strides[3 * dim + 1], strides[3 * dim + 2]);
  }
  return offsets;
}

// Reads element `offset` of `indices` as a position below `size`. If it is out of range, reports that and returns -1.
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
