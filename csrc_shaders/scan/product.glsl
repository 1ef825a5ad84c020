// Makes each "sum" a product: a 64-bit integer, or the bits of an fp32 mantissa in x and its exponent in y. With the
// exponent apart no partial product overflows, so a zero stays zero whatever follows it.
#define Sum uvec2
#define NOTHING Sum(INTEGER ? 1u : 0x3F800000u, 0)
#define IS_WIDE true

// Stores only each walk's total. The reduction shader, which does that for sums, would lose the exponent.
layout(constant_id = 10) const bool TOTALS = false;
#define HAS_TOTALS

const int SCALED = FLOAT + 8;  // the type code of such a pair in memory
const bool INTEGER = !IS_FLOATING(FROM);
const int FROM_SIZE = SIZE_OF(FROM), TO_SIZE = SIZE_OF(TO);

// Returns x * 2^exponent. Zero, infinity and NaN stay in the mantissa.
Sum scaled(float x, int exponent) {
  uint bits = floatBitsToUint(x);
  int field = int(bits >> 23 & 255u);
  if (field == 0 || field == 255) return Sum(bits, exponent);
  return Sum(bits & 0x807FFFFFu | 0x3F800000u, exponent + field - 127);
}

Sum add(Sum a, Sum b) {
  if (INTEGER) return multiply64(a, b);
  return scaled(uintBitsToFloat(a.x) * uintBitsToFloat(b.x), clamp(int(a.y) + int(b.y), -(1 << 29), 1 << 29));
}

Sum term(uvec4 bits, int lane) {
  if (FROM == SCALED) return item_of(bits, lane, 8).xy;
  return INTEGER ? widen_integer(item_of(bits, lane, FROM_SIZE), FROM) : scaled(unpack(bits, lane, FROM), 0);
}

Sum seed(int index) { return load(advance(Address(seeds), index, 8), 8).xy; }

void store_total(int index, Sum total) { store(advance(Address(target), index, 8), 8, uvec4(total, 0, 0)); }

float power_of_two(int exponent) { return uintBitsToFloat(uint(exponent + 127) << 23); }

uvec4 result(Sum product) {
  if (TO == SCALED) return uvec4(product, 0, 0);
  if (INTEGER) return convert(uvec4(product, 0, 0), SIGNED + 8, TO);
  int exponent = clamp(int(product.y), -252, 254), first = exponent / 2;
  float value = rounded_product(uintBitsToFloat(product.x), power_of_two(first));
  return convert(uvec4(floatBitsToUint(rounded_product(value, power_of_two(exponent - first))), 0, 0, 0), FLOAT32, TO);
}
