// Conversion of single elements between any two types. An integer is a 64-bit two's complement (low, high).

uvec2 add64(uvec2 a, uvec2 b) {
  uint carry, low = uaddCarry(a.x, b.x, carry);
  return uvec2(low, a.y + b.y + carry);
}

uvec2 negate64(uvec2 a) { return add64(~a, uvec2(1, 0)); }

uvec2 multiply64(uvec2 a, uvec2 b) {
  uint high, low;
  umulExtended(a.x, b.x, high, low);
  return uvec2(low, high + a.x * b.y + a.y * b.x);
}

uvec2 widen_integer(uvec4 item, int type) {
  if (SIZE_OF(type) == 8) return item.xy;
  if (KIND_OF(type) == BOOL) return uvec2(item.x != 0u ? 1 : 0, 0);
  if (KIND_OF(type) == UNSIGNED) return uvec2(item.x, 0);
  int spare = 32 - 8 * SIZE_OF(type), value = int(item.x << spare) >> spare;
  return uvec2(value, value >> 31);
}

uvec4 narrow_integer(uvec2 value, int type) {
  if (KIND_OF(type) == BOOL) return uvec4(value != uvec2(0) ? 1 : 0, 0, 0, 0);
  if (SIZE_OF(type) == 8) return uvec4(value, 0, 0);
  return uvec4(value.x & 0xFFFFFFFFu >> 32 - 8 * SIZE_OF(type), 0, 0, 0);
}

// Rounds once, to nearest even: the top 31 bits go on, with a last bit that stands for all below them.
float integer_to_float(uvec2 value, bool is_signed) {
  bool negative = is_signed && int(value.y) < 0;
  if (negative) value = negate64(value);
  if (value == uvec2(0)) return 0.0;
  int top = value.y != 0u ? 32 + findMSB(value.y) : findMSB(value.x), up = 31 - top % 32;
  if (value.y == 0u) value = value.yx;
  uint leading = value.y << up | value.x >> 1 >> 31 - up;
  uint sticky = (value.x << up | leading & 1u) != 0u ? 1u : 0u;
  uint bits = (uint(126 + top) << 23) + shift_to_even(leading >> 1 | sticky, 7);
  return uintBitsToFloat(bits | (negative ? 0x80000000u : 0u));
}

// Truncates. As in C, the result for a value outside the target type means nothing.
uvec2 float_to_integer(float x) {
  float size = trunc(abs(x)), high = floor(size / 4294967296.0);
  uvec2 value = uvec2(size - high * 4294967296.0, high);
  return x < 0.0 ? negate64(value) : value;
}

uvec4 narrow_float(float x, int type) {
  uint bits = type == FLOAT32 ? floatBitsToUint(x) : type == FLOAT16 ? round_to_float16(x) : round_to_bfloat16(x);
  return uvec4(bits, 0, 0, 0);
}

uvec4 convert(uvec4 item, int from, int to) {
  if (from == to) return item;
  if (!IS_FLOATING(from)) {
    uvec2 value = widen_integer(item, from);
    if (IS_FLOATING(to)) return narrow_float(integer_to_float(value, KIND_OF(from) == SIGNED), to);
    return narrow_integer(value, to);
  }
  if (KIND_OF(to) == BOOL) return narrow_integer(uvec2(item.x << 33 - 8 * SIZE_OF(from), 0), to);  // all but the sign
  float x = unpack(item, 0, from);
  return IS_FLOATING(to) ? narrow_float(x, to) : narrow_integer(float_to_integer(x), to);
}
