// Arithmetic on 64-bit two's complement integers, as uvec2(low, high). For narrower types, the driver optimises the
// high half away.

bool is_negative(uvec2 a) { return int(a.y) < 0; }
bool is_short(uvec2 a) { return a.y == uint(int(a.x) >> 24) && int(a.y) >> 1 == int(a.y); }  // fits an fp32 exactly
bool below(uvec2 a, uvec2 b) { return a.y == b.y ? a.x < b.x : int(a.y) < int(b.y); }

// Reports division by zero as an index error with size -1, which is how runtime/faults.py recognises it.
void report_zero_division(Address fault) { report_index(fault, uvec2(0), -1); }

// Returns the quotient in xy and the remainder in zw, rounding down if `floored` and otherwise towards zero.
uvec4 divide64(uvec2 a, uvec2 b, bool floored) {
  uvec2 quotient = is_negative(a) ? negate64(a) : a, by = is_negative(b) ? negate64(b) : b, rest = uvec2(0);
  if ((quotient.y | by.y) == 0u) {
    rest.x = quotient.x % max(by.x, 1u);
    quotient.x /= max(by.x, 1u);
  } else {
    [[dont_unroll]] for (int i = 0; i < 64; i++) {
      rest = rest << 1 | uvec2(quotient.y, rest.x) >> 31;
      quotient = quotient << 1 | uvec2(0, quotient.x >> 31);
      if (rest.y == by.y ? rest.x >= by.x : rest.y > by.y) {
        rest = add64(rest, negate64(by));
        quotient.x |= 1u;
      }
    }
  }
  bool opposite = is_negative(a ^ b), adjust = floored && opposite && rest != uvec2(0);
  if (is_negative(a)) rest = negate64(rest);
  return adjust ? uvec4(~quotient, add64(rest, b)) : uvec4(opposite ? negate64(quotient) : quotient, rest);
}

// Integer power. With a negative exponent, the result is 0 unless the base is 1 or -1.
uvec2 power64(uvec2 base, uvec2 exponent) {
  uvec2 product = uvec2(is_negative(exponent) && base != uvec2(1, 0) && base != uvec2(~0u) ? 0 : 1, 0);
  for (; exponent != uvec2(0); exponent = exponent >> 1 | uvec2(exponent.y << 31, 0)) {
    if ((exponent.x & 1u) != 0u) product = multiply64(product, base);
    base = multiply64(base, base);
  }
  return product;
}

// In both shifts, a count that is negative or too large shifts every bit out.
uvec2 shift_left(uvec2 a, uvec2 count) {
  uint by = count.x & 31u;
  uvec2 moved = a << by | uvec2(0, a.x >> 1 >> 31u - by);
  return count.y != 0u || count.x > 63u ? uvec2(0) : count.x > 31u ? uvec2(0, moved.x) : moved;
}

uvec2 shift_right(uvec2 a, uvec2 count) {
  uint all = count.y != 0u ? 63u : min(count.x, 63u), by = all & 31u, high = uint(int(a.y) >> by);
  return all > 31u ? uvec2(high, int(a.y) >> 31) : uvec2(a.x >> by | a.y << 1 << 31u - by, high);
}
