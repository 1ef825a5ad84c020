// Strided copy with a cast. An invocation writes VECTOR adjacent elements. Dimension 0 varies fastest across
// invocations and counts whole vectors. The host orders the dimensions so that reads and writes are both coalesced.
// The including file defines CAST, a function like `convert`.
#include "include/slices.glsl"

layout(constant_id = 1) const int FROM = FLOAT32;
layout(constant_id = 2) const int TO = FLOAT32;
layout(constant_id = 3) const int RANK = 1;
layout(constant_id = 4) const int VECTOR = 1;
layout(constant_id = 5) const bool GATHER = false;  // load elements one by one: they are `step` apart, or unaligned
layout(constant_id = 6) const bool PADDED = false;  // in dimension 0, elements from `valid` onwards are zeros

layout(push_constant) uniform Arguments {
  Source source;
  Target target;
  Divisor sizes[6];
  int source_strides[6], target_strides[6];
  uint count;
  int step, valid;
};

void main() {
  uint rest = item_index();
  if (rest >= count) return;
  ivec3 start = slice_start(rest);
  int to = start.x, from = start.y, first = 0;
  UNROLLED(dim, RANK) {
    int position = dim == RANK - 1 ? int(rest) : split(rest, sizes[dim]);
    from += position * source_strides[dim];
    to += position * target_strides[dim];
    if (dim == 0) first = position * VECTOR;
  }
  Address at = advance(Address(source), from, SIZE_OF(FROM));
  uvec4 loaded = GATHER ? uvec4(0) : load(at, VECTOR * SIZE_OF(FROM)), result = uvec4(0);
  UNROLLED(i, VECTOR) {
    uvec4 item = uvec4(0);
    if (!GATHER) item = item_of(loaded, i, SIZE_OF(FROM));
    else if (!PADDED || first + i < valid) item = load(advance(at, i * step, SIZE_OF(FROM)), SIZE_OF(FROM));
    set_item(result, i, SIZE_OF(TO), CAST(item, FROM, TO));
  }
  store(advance(Address(target), to, SIZE_OF(TO)), VECTOR * SIZE_OF(TO), result);
}
