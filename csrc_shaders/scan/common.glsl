// Helpers for the two shaders that compute prefix sums over the middle axis of a dense (outer, length, inner).
// The axis is cut into segments. A "walk" is LANES invocations that read one segment together, in `steps` steps of
// LOADS loads each.
#include "include/convert.glsl"

layout(constant_id = 1) const int FROM = FLOAT32;
layout(constant_id = 2) const int TO = FLOAT32;
layout(constant_id = 3) const int VECTOR = 4;
layout(constant_id = 4) const int LOADS = 4;  // a power of two
layout(constant_id = 5) const int LANES = 1;  // a power of two
layout(constant_id = 6) const bool COLUMNS = false;  // these three are as in reduce/walk.glsl
layout(constant_id = 7) const bool RAGGED = false;
layout(constant_id = 8) const bool WHOLE = false;
layout(constant_id = 9) const bool SEEDED = false;  // `seeds` holds the prefix sums of the segments' totals
layout(constant_id = 10) const bool PRODUCT = false;  // every "sum" is a product instead

layout(push_constant) uniform Arguments {
  Source source, seeds;
  Target target;
  Divisor segments, columns;  // columns is inner / VECTOR
  uint count;  // the number of walks
  int length, steps;
};

// A sum is the bits of an fp32 in x, or a 64-bit integer.
#define Sum uvec2
const bool INTEGER = !IS_FLOATING(FROM);
const int SUM_TYPE = INTEGER ? SIGNED + 8 : FLOAT32;
const int FROM_SIZE = SIZE_OF(FROM), TO_SIZE = SIZE_OF(TO), SUM_SIZE = SIZE_OF(SUM_TYPE);

#define NOTHING Sum(!PRODUCT ? 0u : INTEGER ? 1u : 0x3F800000u, 0)

Sum add(Sum a, Sum b) {
  if (PRODUCT) return INTEGER ? multiply64(a, b) : Sum(floatBitsToUint(uintBitsToFloat(a.x) * uintBitsToFloat(b.x)), 0);
  return INTEGER ? add64(a, b) : Sum(floatBitsToUint(uintBitsToFloat(a.x) + uintBitsToFloat(b.x)), 0);
}

// Returns element `lane` of a loaded vector as a sum.
Sum term(uvec4 bits, int lane) {
  if (INTEGER) return widen_integer(item_of(bits, lane, FROM_SIZE), FROM);
  return Sum(floatBitsToUint(unpack(bits, lane, FROM)), 0);
}

Sum seed(int index) { return load(advance(Address(seeds), index, SUM_SIZE), SUM_SIZE).xy; }

// Converts a sum to an element of the target.
uvec4 result(Sum sum) {
  if (TO == FLOAT16) return uvec4(pack_pair(uintBitsToFloat(sum.x), 0.0, TO), 0, 0, 0);
  return convert(uvec4(sum, 0, 0), SUM_TYPE, TO);
}
