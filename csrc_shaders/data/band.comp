// Copies the elements of contiguous matrices for which low <= column - row <= high, and zeroes the others.
// An invocation moves VECTOR elements of one row.
#version 460
#include "include/common.glsl"

layout(constant_id = 1) const int SIZE = 4;  // bytes per element
layout(constant_id = 2) const int VECTOR = 1;

layout(push_constant) uniform Arguments {
  Source source;
  Target target;
  Divisor vectors, rows;  // vectors per row, and rows per matrix
  uint count;
  int low, high;
};

void main() {
  uint rest = item_index();
  if (rest >= count) return;
  int column = split(rest, vectors) * VECTOR, first = column - split(rest, rows);
  uvec4 loaded = uvec4(0), kept = uvec4(0);
  if (first <= high && first + VECTOR > low) {
    loaded = load(advance(Address(source), int(item_index()), VECTOR * SIZE), VECTOR * SIZE);
  }
  UNROLLED(i, VECTOR) {
    if (first + i >= low && first + i <= high) set_item(kept, i, SIZE, item_of(loaded, i, SIZE));
  }
  store(advance(Address(target), int(item_index()), VECTOR * SIZE), VECTOR * SIZE, kept);
}
