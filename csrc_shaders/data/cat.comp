// Concatenates up to eight matrices side by side. Sizes are in units of UNIT bytes, and an invocation copies one unit.
// Source k fills the columns from ends[k - 1] to ends[k]. Its rows have no gaps between them unless STRIDED, in which
// case there are at most four sources, and ends[4 + k] is the row stride of source k.
#version 460
#include "include/common.glsl"

layout(constant_id = 1) const int UNIT = 16;
layout(constant_id = 2) const int SOURCES = 8;
layout(constant_id = 3) const bool STRIDED = false;

layout(push_constant) uniform Arguments {
  Source source0, source1, source2, source3, source4, source5, source6, source7;
  Target target;
  Divisor columns;
  int ends[8];
  int target_stride;
  uint count;
};

void main() {
  uint row = item_index();
  if (row >= count) return;
  int column = split(row, columns), start = 0, end = ends[0], stride = ends[4];
  Address source = Address(source0);
#define CONSIDER(k, address)                  \
  if (k < SOURCES && column >= ends[k - 1]) { \
    source = Address(address);                \
    start = ends[k - 1];                      \
    end = ends[k];                            \
    stride = ends[4 + k % 4];                 \
  }
  CONSIDER(1, source1) CONSIDER(2, source2) CONSIDER(3, source3) CONSIDER(4, source4)
  CONSIDER(5, source5) CONSIDER(6, source6) CONSIDER(7, source7)
  uvec4 bits = load(advance(source, int(row) * (STRIDED ? stride : end - start) + column - start, UNIT), UNIT);
  store(advance(Address(target), int(row) * target_stride + column, UNIT), UNIT, bits);
}
