// Exponentials and logarithms, accurate to a few ulp. GLSL's exp loses accuracy for large arguments, and its log near
// 1. A vec2 argument is an unevaluated sum of a value and a small correction.

const float LN2_HIGH = 0.693145751953125, LN2_LOW = 1.42860682e-6;  // LN2_HIGH times an exponent is exact

// Returns r and sets n, such that e^x = 2^n * (1 + r).
float reduced_exp(vec2 x, out int n) {
  float near = bounded(x.x, -110.0, 90.0), whole = roundEven(near * 1.44269504);
  precise float high = fma(whole, -LN2_HIGH, near), low = fma(whole, -LN2_LOW, near == x.x ? x.y : 0.0), r = high + low;
  float series = 0.5 + r * (1.0 / 6 + r * (1.0 / 24 + r * (1.0 / 120 + r * (1.0 / 720 + r * (1.0 / 5040)))));
  precise float sum = high + fma(r * r, series, low);
  n = int(whole);
  return sum;
}

// Returns x * 2^n, in two multiplications because 2^n itself may be out of range.
float scaled(float x, int n) {
  precise float product = x * intBitsToFloat(127 + (n >> 1) << 23) * intBitsToFloat(127 + n - (n >> 1) << 23);
  return product;
}

// Returns (e^x, e^x - 1).
vec2 exponentials(vec2 x) {
  int n;
  float part = reduced_exp(x, n), power = intBitsToFloat(127 + clamp(n, -30, 30) << 23);
  precise float whole = scaled(1.0 + part, n), less = fma(part, power, power - 1.0);
  return is_nan(x.x) ? x.xx : vec2(whole, n > 30 ? whole : x.x == 0.0 ? x.x : less);
}

// Multiplies two unevaluated sums.
vec2 times(vec2 a, vec2 b) {
  precise float high = a.x * b.x, low = excess(a.x, b.x, high) + (a.x * b.y + a.y * b.x);
  return vec2(high, is_finite(low) ? low : 0.0);
}

// Returns a + b and its rounding error. It needs |a| >= |b|, or a = 0.
vec2 exact_sum(float a, float b) {
  precise float high = a + b, low = b - (high - a);
  return vec2(high, low);
}

// Returns ln x to about 30 bits. For a significand m in [sqrt(1/2), sqrt(2)], ln m = 2 atanh((m - 1) / (m + 1)).
vec2 logarithm(float x) {
  int n = floatBitsToInt(x) - 0x3F3504F3 >> 23;
  precise float f = intBitsToFloat(floatBitsToInt(x) - (n << 23)) - 1.0;
  vec2 bottom = exact_sum(2.0, f);
  precise float inverse = 1.0 / bottom.x, s = f * inverse, low = (excess(s, bottom.x, f) + s * bottom.y) * -inverse;
  float z = s * s, series = s * z * (2.0 / 3 + z * (2.0 / 5 + z * (2.0 / 7 + z * (2.0 / 9 + z * (2.0 / 11)))));
  vec2 sum = exact_sum(float(n) * LN2_HIGH, 2.0 * s);
  precise float rest = series + (sum.y + float(n) * LN2_LOW + 2.0 * low * (1.0 + z));
  if (x > 0.0 && is_finite(x)) return exact_sum(sum.x, rest);
  return vec2(x == 0.0 ? -INFINITY : x < 0.0 ? NOT_A_NUMBER : x, 0.0);
}

// Returns a^b with C's special cases, given `size` = |a|^b.
float signed_power(float a, float b, float size) {
  bool whole = floor(b) == b, odd = whole && floor(0.5 * b) != 0.5 * b;
  float power = a < 0.0 && is_finite(a) && !whole ? NOT_A_NUMBER : flipped(size, odd && has_sign(a));
  return a == 1.0 || b == 0.0 || a == -1.0 && abs(b) == INFINITY ? 1.0 : power;
}

float error_function(float x) {
  float z = x * x, series = 1.0 / 685440 + z * (-1.0 / 6894720 + z * (1.0 / 76204800));
  series = 1.0 / 216 + z * (-1.0 / 1320 + z * (1.0 / 9360 + z * (-1.0 / 75600 + z * series)));
  series = 1.12837917 + 1.12837917 * z * (-1.0 / 3 + z * (1.0 / 10 + z * (-1.0 / 42 + z * series)));
  return z < 1.0 || is_nan(x) ? x * series : with_sign(1.0 - 2.0 * normal_cdf(-1.41421356 * abs(x)), x);
}
