// Sine, cosine and arctangent, accurate to a few ulp. Vulkan requires only 11 bits from the built-in sin and cos, and
// only between -pi and pi.

const float PI = 3.14159265;

// Returns 96 bits of 2 / pi, starting `skip` bits into its expansion, which is padded with 32 zeros before the point.
uvec3 two_over_pi(int skip) {
  uvec4 words = skip < 32    ? uvec4(0u, 0xA2F9836Eu, 0x4E441529u, 0xFC2757D1u)
                : skip < 64  ? uvec4(0xA2F9836Eu, 0x4E441529u, 0xFC2757D1u, 0xF534DDC0u)
                : skip < 96  ? uvec4(0x4E441529u, 0xFC2757D1u, 0xF534DDC0u, 0xDB629599u)
                : skip < 128 ? uvec4(0xFC2757D1u, 0xF534DDC0u, 0xDB629599u, 0x3C439041u)
                             : uvec4(0xF534DDC0u, 0xDB629599u, 0x3C439041u, 0xFE5163ABu);
  return words.xyz << (skip & 31) | words.yzw >> 1 >> 31 - (skip & 31);
}

// Range reduction: returns |x| minus the nearest multiple of pi / 2, and sets `quarters` to that multiple modulo 4. It
// multiplies by 2 / pi in integers, and skips the bits that could only add whole turns.
float reduced_angle(float x, out uint quarters) {
  uint bits = floatBitsToUint(x) & ~SIGN;
  uint significand = bits & 0x7FFFFFu | 0x800000u;
  uvec3 factor = two_over_pi(int(bits >> 23) - 120);
  uvec2 ends = uvec2(wide_product(factor.z, significand).y, factor.x * significand);
  uvec2 turns = add64(wide_product(factor.y, significand), ends);
  uvec2 part = uvec2(turns.x << 2, turns.y << 2 | turns.x >> 30);
  bool small = abs(x) < PI / 4, back = int(part.y) < 0;
  if (back) part = ~part;
  quarters = small ? 0u : turns.y + 0x20000000u >> 30;
  float size = float(part.y >> 8) * (PI / 33554432.0);
  size += (float(part.y & 0xFFu) + float(part.x) / 4294967296.0) * (PI / 8589934592.0);
  return small ? abs(x) : flipped(size, back);
}

vec2 sine_and_cosine(float x) {
  uint quarters;
  float r = reduced_angle(x, quarters), z = r * r;
  float sine = r + r * z * (-1.0 / 6 + z * (1.0 / 120 + z * (-1.0 / 5040 + z * (1.0 / 362880))));
  float cosine = 1.0 + z * (-0.5 + z * (1.0 / 24 + z * (-1.0 / 720 + z * (1.0 / 40320 + z * (-1.0 / 3628800)))));
  vec2 both = (quarters & 1u) == 0u ? vec2(sine, cosine) : vec2(cosine, sine);
  both = vec2(flipped(both.x, quarters >= 2u != has_sign(x)), flipped(both.y, (quarters + 1u & 2u) != 0u));
  return is_finite(x) ? both : vec2(NOT_A_NUMBER);
}

// C's atan2, given `ratio` = min(|x|, |y|) / max(|x|, |y|).
float angle(float y, float x, float ratio) {
  float t = abs(x) == abs(y) ? float(x != 0.0) : ratio;
  bool far = t > 0.5;
  if (far) t = (t - 1.0) / (t + 1.0);
  float z = t * t, series = 1.0 / 13 + z * (-1.0 / 15 + z * (1.0 / 17 + z * (-1.0 / 19 + z * (1.0 / 21))));
  series = t + t * z * (-1.0 / 3 + z * (1.0 / 5 + z * (-1.0 / 7 + z * (1.0 / 9 + z * (-1.0 / 11 + z * series)))));
  float size = far ? PI / 4 + series : series;
  if (abs(y) > abs(x)) size = PI / 2 - size;
  if (has_sign(x)) size = PI - size;
  return is_nan(x) || is_nan(y) ? NOT_A_NUMBER : with_sign(size, y);
}
