// Complex products, and roots of unity that are accurate to fp32. Vulkan requires only 11 bits from sin and cos.
// An angle is a `turn`: a fraction of the circle in units of 2^-32, so that whole circles wrap away exactly.

vec2 times(vec2 a, vec2 b) { return vec2(a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x); }
vec2 times_minus_i(vec2 a) { return vec2(a.y, -a.x); }
vec2 conjugate(vec2 a) { return vec2(a.x, -a.y); }

// Returns exp(-2 pi i * turn), by a series around the nearest quarter of the circle.
vec2 root(uint turn) {
  float r = float(int(turn << 2)) * 3.657295198e-10, z = r * r;  // 2 pi / 2^34
  float sine = r + r * z * (-1.0 / 6 + z * (1.0 / 120 + z * (-1.0 / 5040 + z * (1.0 / 362880))));
  float cosine = 1.0 + z * (-0.5 + z * (1.0 / 24 + z * (-1.0 / 720 + z * (1.0 / 40320 + z * (-1.0 / 3628800)))));
  uint quarters = turn + 0x20000000u >> 30;
  vec2 near = (quarters & 1u) == 0u ? vec2(cosine, -sine) : vec2(-sine, -cosine);
  return quarters < 2u ? near : -near;
}

// Returns k / n as a turn. `n` must be a constant, and both must be below 2^16.
uint turn_of(uint k, uint n) {
  if ((n & n - 1u) == 0u) return k * (0xFFFFFFFFu / n + 1u);
  return k * (0xFFFFFFFFu / n) + k * (0xFFFFFFFFu % n + 1u) / n;
}

// Returns `k` times a 64-bit fraction of the circle, as a turn.
uint turn_of(uint k, uvec2 fraction) { return k * fraction.y + wide_product(k, fraction.x).y; }
