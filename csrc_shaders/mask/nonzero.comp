// Writes the coordinates of a mask's first `rows` set elements as int64, with `fill` in any rows that are left over.
// The positions in a tile are first packed in shared memory, so that adjacent invocations write adjacent rows.
// A launch writes RANK columns, from the last one backwards, and `inner` is the size of the dimensions after those.
#version 460
#include "include/common.glsl"

layout(constant_id = 1) const int RANK = 1;

layout(push_constant) uniform Arguments {
  Source mask, counts;
  Target target;
  Divisor inner, sizes[8];
  uvec2 fill;
  uint length, chunk, chunks, rows;
  int row_stride, column_stride;
};

#include "mask/chunks.glsl"

shared uint positions[TILE];

void write(uint row, int column, uvec2 value) {
  store(advance(Address(target), int(row) * row_stride - column * column_stride, 8), 8, uvec4(value, 0, 0));
}

void main() {
  uint self = gl_LocalInvocationID.x, start = group_index() * chunk;
  uint found = sum_of_counts(Address(counts), chunks);
  for (uint row = max(start, min(found, rows)) + self; row < min(start + chunk, rows); row += uint(THREADS))
    UNROLLED(column, RANK) write(row, column, fill);
  if (group_index() >= chunks) return;

  uint written = sum_of_counts(Address(counts), group_index());
  for (uint tile = start; tile < start + chunk; tile += uint(TILE)) {
    uint first = tile + self * uint(OWN), bits = mask_bits(first), total;
    uint slot = sum_before(uint(bitCount(bits)), total);  // its barriers also end the last tile's reads of `positions`
    UNROLLED(i, OWN) if ((bits >> i & 1u) != 0u) positions[slot++] = first + uint(i);
    barrier();
    for (uint i = self; i < total && written + i < rows; i += uint(THREADS)) {
      uint rest = positions[i];
      split(rest, inner);
      UNROLLED(column, RANK) write(written + i, column, uvec2(split(rest, sizes[column]), 0));
    }
    written += total;
  }
}
