// The small forward DFTs that an FFT is made of. Each transforms the first `radix` values of `v` in place.
// Every index is a constant once the loops are unrolled, so `v` stays in registers. The including file declares
// LARGEST, the largest radix that it uses.

vec2 v[13];

#define EACH_POINT(r, radix) UNROLLED(r, LARGEST) if (r < (radix))

// (cos, sin) of 2 pi m / p for m from 1 to p / 2, where p is 3, 5, 7, 11 and 13 in turn.
const vec2 ODD_ROOTS[17] = {
    vec2(-0.5, 0.8660254038),
    vec2(0.3090169944, 0.9510565163), vec2(-0.8090169944, 0.5877852523),
    vec2(0.6234898019, 0.7818314825), vec2(-0.2225209340, 0.9749279122), vec2(-0.9009688679, 0.4338837391),
    vec2(0.8412535328, 0.5406408175), vec2(0.4154150130, 0.9096319954), vec2(-0.1423148383, 0.9898214419),
    vec2(-0.6548607339, 0.7557495744), vec2(-0.9594929736, 0.2817325568),
    vec2(0.8854560257, 0.4647231720), vec2(0.5680647467, 0.8229838659), vec2(0.1205366803, 0.9927088741),
    vec2(-0.3546048870, 0.9350162427), vec2(-0.7485107482, 0.6631226582), vec2(-0.9709418174, 0.2393156643)};

vec2 odd_root(const int prime, const int power) {
  int first = prime == 3 ? 0 : prime == 5 ? 1 : prime == 7 ? 3 : prime == 11 ? 6 : 11, m = power % prime;
  return 2 * m < prime ? ODD_ROOTS[first + m - 1] : conjugate(ODD_ROOTS[first + prime - m - 1]);
}

void dft2(inout vec2 a, inout vec2 b) {
  vec2 sum = a + b;
  b = a - b;
  a = sum;
}

void dft4(inout vec2 a, inout vec2 b, inout vec2 c, inout vec2 d) {
  vec2 even_sum = a + c, even_difference = a - c, odd_sum = b + d, odd_difference = times_minus_i(b - d);
  a = even_sum + odd_sum;
  b = even_difference + odd_difference;
  c = even_sum - odd_sum;
  d = even_difference - odd_difference;
}

void dft8() {
  const float ROOT_HALF = 0.7071067812;
  UNROLLED(r, 4) dft2(v[r], v[r + 4]);
  vec2 even[4] = {v[0], v[1], v[2], v[3]};
  vec2 odd[4] = {v[4], (times_minus_i(v[5]) + v[5]) * ROOT_HALF, times_minus_i(v[6]),
                 (times_minus_i(v[7]) - v[7]) * ROOT_HALF};
  dft4(even[0], even[1], even[2], even[3]);
  dft4(odd[0], odd[1], odd[2], odd[3]);
  UNROLLED(r, 4) {
    v[2 * r] = even[r];
    v[2 * r + 1] = odd[r];
  }
}

// A direct sum, in which points m and prime - m share their products.
void dft_odd(const int prime) {
  vec2 first = v[0], sums[6], differences[6];
  UNROLLED(m, LARGEST / 2) if (m < prime / 2) {
    sums[m] = v[m + 1] + v[prime - 1 - m];
    differences[m] = times_minus_i(v[m + 1] - v[prime - 1 - m]);
    v[0] += sums[m];
  }
  UNROLLED(k, LARGEST / 2) if (k < prime / 2) {
    vec2 cosines = first, sines = vec2(0);
    UNROLLED(m, LARGEST / 2) if (m < prime / 2) {
      vec2 w = odd_root(prime, (k + 1) * (m + 1));
      cosines += w.x * sums[m];
      sines += w.y * differences[m];
    }
    v[k + 1] = cosines + sines;
    v[prime - 1 - k] = cosines - sines;
  }
}

void butterfly(const int radix) {
  if (radix == 2) dft2(v[0], v[1]);
  else if (radix == 4) dft4(v[0], v[1], v[2], v[3]);
  else if (radix == 8) dft8();
  else if (radix > 1) dft_odd(radix);
}

// Multiplies v[r] by root(r * turn). The powers of two come from the series, and each other is a product of a few.
void twiddle(const int radix, uint turn) {
  vec2 w[13];
  EACH_POINT(r, radix) if (r > 0) {
    int rest = r & r - 1;
    w[r] = rest == 0 ? root(uint(r) * turn) : times(w[rest], w[r - rest]);
    v[r] = times(v[r], w[r]);
  }
}
