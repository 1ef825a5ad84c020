// Arithmetic that is exact, or rounded as IEEE 754 requires, even where a device's own division, sqrt and fma are not.

const uint SIGN = 0x80000000u;
const float TINY = 1e-30;  // below this, `excess` meets subnormal numbers, which a device may flush

bool is_finite(float x) { return (floatBitsToUint(x) & ~SIGN) < 0x7F800000u; }
bool has_sign(float x) { return floatBitsToInt(x) < 0; }
float flipped(float x, bool flip) { return uintBitsToFloat(floatBitsToUint(x) ^ (flip ? SIGN : 0u)); }
float with_sign(float x, float of) { return uintBitsToFloat(floatBitsToUint(x) & ~SIGN | floatBitsToUint(of) & SIGN); }

// Returns a * b - c accurately, for c near a * b. The 12-bit halves multiply exactly, whether or not fma is fused.
float excess(float a, float b, float c) {
  vec2 high = uintBitsToFloat(floatBitsToUint(vec2(a, b)) & 0xFFFFF000u);
  precise vec2 low = vec2(a, b) - high;
  precise float rest = fma(low.x, low.y, fma(low.x, high.y, fma(high.x, low.y, fma(high.x, high.y, -c))));
  return rest;
}

// `divide` and `square_root` refine the device's result with one Newton step.
float divide(float a, float b) {
  float scale = abs(b) > 1e30 ? 0.25 : 1.0;  // the reciprocal must not be subnormal
  float top = rounded_product(a, scale), bottom = rounded_product(b, scale);
  precise float inverse = 1.0 / bottom, rough = rounded_product(top, inverse);
  precise float better = fma(excess(rough, bottom, top), -inverse, rough);
  return is_finite(better) && min(abs(rough), min(abs(a), abs(b))) > TINY ? better : rough;
}

float square_root(float x) {
  precise float rough = keep_nan(x, sqrt(x)), better = fma(excess(rough, rough, x), -0.5 / rough, rough);
  return x < 0.0 ? NOT_A_NUMBER : is_finite(better) && x > TINY ? better : rough;
}

// C's fmod: long division of the significands, eight bits at a time.
float truncated_remainder(float a, float b) {
  uvec2 bits = floatBitsToUint(vec2(a, b)) & ~SIGN, significands = bits & 0x7FFFFFu | 0x800000u;
  int exponent = int(bits.y >> 23), gap = int(bits.x >> 23) - exponent;
  uint rest = significands.x % significands.y;
  for (; gap > 0; gap -= 8) rest = (rest << min(gap, 8)) % significands.y;
  precise float size = float(rest) * (1.0 / 8388608.0) * uintBitsToFloat(exponent << 23);
  return !is_finite(a) || is_nan(b) || exponent == 0 ? NOT_A_NUMBER : bits.x < bits.y ? a : with_sign(size, a);
}

// Returns Python's a // b and a % b, given C's remainder `rest`.
vec2 floored_division(float a, float b, float rest) {
  bool adjust = rest != 0.0 && (b < 0.0) != (rest < 0.0);
  precise float multiple = b == 0.0 ? a : a - rest;
  precise float quotient = divide(multiple, b) - (adjust && b != 0.0 ? 1.0 : 0.0);
  precise float whole = keep_nan(quotient, floor(quotient));
  if (quotient - whole > 0.5) whole += 1.0;
  return vec2(quotient == 0.0 ? flipped(0.0, has_sign(a) != has_sign(b)) : whole, adjust ? rest + b : rest);
}
