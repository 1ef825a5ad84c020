// Converts single elements between any two types. An integer is held as a 64-bit two's complement uvec2(low, high). An
// "item" is the raw bits of one element, in the low bytes of a uvec4.

uvec2 add64(uvec2 a, uvec2 b) {
  uint carry, low = uaddCarry(a.x, b.x, carry);
  return uvec2(low, a.y + b.y + carry);
}

uvec2 negate64(uvec2 a) { return add64(~a, uvec2(1, 0)); }

uvec2 multiply64(uvec2 a, uvec2 b) { return wide_product(a.x, b.x) + uvec2(0, a.x * b.y + a.y * b.x); }

// Extends an item of an integer or bool type to 64 bits.
uvec2 widen_integer(uvec4 item, int type) {
  if (SIZE_OF(type) == 8) return item.xy;
  if (KIND_OF(type) == BOOL) return uvec2(item.x != 0u ? 1 : 0, 0);
  if (KIND_OF(type) == UNSIGNED) return uvec2(item.x, 0);
  int spare = 32 - 8 * SIZE_OF(type), value = int(item.x << spare) >> spare;
  return uvec2(value, value >> 31);
}

// Wraps a 64-bit integer to an item of an integer or bool type.
uvec4 narrow_integer(uvec2 value, int type) {
  if (KIND_OF(type) == BOOL) return uvec4(value != uvec2(0) ? 1 : 0, 0, 0, 0);
  if (SIZE_OF(type) == 8) return uvec4(value, 0, 0);
  return uvec4(value.x & 0xFFFFFFFFu >> 32 - 8 * SIZE_OF(type), 0, 0, 0);
}

// Converts a 64-bit integer to fp32, rounding once to nearest even. It keeps the top 31 bits, the last of which is a
// sticky bit for all those below.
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

// Converts fp32 to a 64-bit integer by truncation. As in C, the result is undefined for a value that is out of range.
uvec2 float_to_integer(float x) {
  float size = trunc(abs(x)), high = floor(size / 4294967296.0);
  uvec2 value = uvec2(size - high * 4294967296.0, high);
  return x < 0.0 ? negate64(value) : value;
}

// Rounds an fp32 to an item of a floating type.
uvec4 narrow_float(float x, int type) {
  uint bits = type == FLOAT32 ? floatBitsToUint(x) : type == FLOAT16 ? round_to_float16(x) : round_to_bfloat16(x);
  return uvec4(bits, 0, 0, 0);
}

// Casts an item from one type to another.
uvec4 convert(uvec4 item, int from, int to) {
  if (from == to) return item;
  if (!IS_FLOATING(from)) {
    uvec2 value = widen_integer(item, from);
    if (IS_FLOATING(to)) return narrow_float(integer_to_float(value, KIND_OF(from) == SIGNED), to);
    return narrow_integer(value, to);
  }
  if (KIND_OF(to) == BOOL) return narrow_integer(uvec2(item.x << 33 - 8 * SIZE_OF(from), 0), to);  // without the sign
  float x = unpack(item, 0, from);
  return IS_FLOATING(to) ? narrow_float(x, to) : narrow_integer(float_to_integer(x), to);
}
