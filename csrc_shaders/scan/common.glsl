// What the two shaders for running sums over the middle axis of a dense (outer, length, inner) share.
// The axis is cut into segments. LANES invocations walk one segment together, in `steps` steps of LOADS loads each.
#include "include/convert.glsl"

layout(constant_id = 1) const int FROM = FLOAT32;
layout(constant_id = 2) const int TO = FLOAT32;
layout(constant_id = 3) const int VECTOR = 4;
layout(constant_id = 4) const int LOADS = 4;  // a power of two
layout(constant_id = 5) const int LANES = 1;  // a power of two
layout(constant_id = 6) const bool COLUMNS = false;  // these three are as in reduce/walk.glsl
layout(constant_id = 7) const bool RAGGED = false;
layout(constant_id = 8) const bool WHOLE = false;
layout(constant_id = 9) const bool SEEDED = false;  // `seeds` holds the running sums of the segments' totals

layout(push_constant) uniform Arguments {
  Source source, seeds;
  Target target;
  Divisor segments, columns;  // columns is inner / VECTOR
  uint count;  // walks in all
  int length, steps;
};

// The bits of an fp32 in x, or a 64-bit integer.
#define Sum uvec2
const bool INTEGER = !IS_FLOATING(FROM);
const int SUM_TYPE = INTEGER ? SIGNED + 8 : FLOAT32;
const int FROM_SIZE = SIZE_OF(FROM), TO_SIZE = SIZE_OF(TO), SUM_SIZE = SIZE_OF(SUM_TYPE);

Sum add(Sum a, Sum b) {
  return INTEGER ? add64(a, b) : Sum(floatBitsToUint(uintBitsToFloat(a.x) + uintBitsToFloat(b.x)), 0);
}

Sum term(uvec4 bits, int lane) {
  if (INTEGER) return widen_integer(item_of(bits, lane, FROM_SIZE), FROM);
  return Sum(floatBitsToUint(unpack(bits, lane, FROM)), 0);
}

Sum seed(int index) { return load(advance(Address(seeds), index, SUM_SIZE), SUM_SIZE).xy; }

uvec4 result(Sum sum) {
  if (TO == FLOAT16) return uvec4(pack_pair(uintBitsToFloat(sum.x), 0.0, TO), 0, 0, 0);
  return convert(uvec4(sum, 0, 0), SUM_TYPE, TO);
}
