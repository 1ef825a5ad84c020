// Adds the partial sums of a GEMM in a fixed order, and applies the epilogue.
#version 460
#include "include/common.glsl"

layout(constant_id = 1) const int SPLITS = 2;  // `splits`, or 0 for a pipeline that takes any number
const int LOADS = SPLITS == 0 ? 8 : SPLITS < 16 ? SPLITS : 16;  // loads in flight

layout(push_constant) uniform Arguments {
  Source partials;
  Target target;
  Divisor row_length;
  uint count;  // vectors in the result
  int splits;
};

#include "gemm/epilogue.glsl"

void main() {
  uint index = item_index();
  if (index >= count) return;
  int at = int(index) * OUT_VECTOR, parts = SPLITS == 0 ? splits : SPLITS;
  uint row = uint(at);
  int column = split(row, row_length);
  Place place = Place(at, int(row), column, true);
  Preloaded preloaded = preload(column);
  uvec4 ahead = operand_at(place);
  vec4 sums = vec4(0);
  for (int first = 0; first < parts; first += LOADS) {
    vec4 recent = vec4(0);
    UNROLLED(i, LOADS) {
      Address from = advance(Address(partials), min(first + i, parts - 1) * int(count) * OUT_VECTOR + at, 4);
      vec4 some = uintBitsToFloat(load(from, OUT_VECTOR * 4));
      recent += first + i < parts ? some : vec4(0);
    }
    sums += recent;
  }
  store_results(place, sums, preloaded, ahead);
}
