// Binary search: finds where each source element belongs in a row of `length` ascending boundaries. All three tensors
// are contiguous, and each `run` consecutive elements share a row. An invocation searches for one element.
// It probes in the same order as the CPU, so the results match even for rows that hold NaN or are not sorted.
#version 460
#include "include/common.glsl"
#include "include/convert.glsl"

layout(constant_id = 1) const int TYPE = FLOAT32;  // of the source and the boundaries
layout(constant_id = 2) const int INDEX = 8;       // bytes per element of the target
layout(constant_id = 3) const bool RIGHT = false;  // whether an element goes after boundaries that equal it

layout(push_constant) uniform Arguments {
  Source source, boundaries;
  Target target;
  Divisor run;
  uint count;
  int length;
};

// Floats are compared as integers, since a device may flush denormals and assume that nothing is NaN.
struct Key {
  uvec2 value;  // signed, as (low, high)
  bool unordered;
};

Key key_at(Address tensor, int index) {
  uvec4 bits = load(advance(tensor, index, SIZE_OF(TYPE)), SIZE_OF(TYPE));
  if (!IS_FLOATING(TYPE)) return Key(widen_integer(bits, TYPE), false);
  uint top = bits.x << 32 - 8 * SIZE_OF(TYPE);
  uvec2 size = uvec2(top & 0x7FFFFFFFu, 0);
  return Key(int(top) < 0 ? negate64(size) : size, size.x > (TYPE == FLOAT16 ? 0x7C000000u : 0x7F800000u));
}

bool below(uvec2 a, uvec2 b) { return a.y == b.y ? a.x < b.x : int(a.y) < int(b.y); }

void main() {
  uint row = item_index();
  if (row >= count) return;
  split(row, run);
  Key element = key_at(Address(source), int(item_index()));
  int low = 0, high = length;
  while (low < high) {
    int middle = low + (high - low >> 1);
    Key boundary = key_at(Address(boundaries), int(row) * length + middle);
    bool after = RIGHT ? !below(element.value, boundary.value) : below(boundary.value, element.value);
    if (after || element.unordered || boundary.unordered) low = middle + 1;
    else high = middle;
  }
  store(advance(Address(target), int(item_index()), INDEX), INDEX, uvec4(low, 0, 0, 0));
}
