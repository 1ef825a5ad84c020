// A sum is the bits of an fp32 in x, or a 64-bit integer.
#define Sum uvec2
#define NOTHING Sum(0)
#define IS_WIDE INTEGER  // whether a sum uses both words
const bool INTEGER = !IS_FLOATING(FROM);
const int SUM_TYPE = INTEGER ? SIGNED + 8 : FLOAT32;
const int FROM_SIZE = SIZE_OF(FROM), TO_SIZE = SIZE_OF(TO), SUM_SIZE = SIZE_OF(SUM_TYPE);

Sum add(Sum a, Sum b) {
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
