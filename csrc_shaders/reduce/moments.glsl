// Running moments for a variance, as a vec4: the count, the mean as a rounded value and a remainder, and the sum of
// squared deviations. A negative sum marks values that would overflow: it is minus the sum for the values times SHRINK.

const float SHRINK = 1.0 / 4835703278458516698824704.0;  // 2^-82, so that no sum of squares overflows
const float MOST_SQUARES = 1e36;
const bool MAY_OVERFLOW = FROM != FLOAT16;

// Returns the moments of `terms` values, given the sums of their deviations from a rough mean and of the squared
// deviations. `share` is 1 / terms. Equal values give a variance of exactly 0.
vec4 moments_around(float rough, vec2 sums, float terms, float share) {
  precise float mean = rough + sums.x * share, moved = mean - rough, remainder = (sums.x - moved * terms) * share;
  precise float squares = sums.y - sums.x * (moved + remainder);
  return vec4(terms, is_nan(sums.x) ? rough : mean, remainder, squares < 0.0 ? 0.0 : squares);
}

// Returns the moments of the values times SHRINK. `regrown` converts such moments back.
vec4 shrunk(vec4 moments) {
  precise vec4 small = vec4(moments.x, moments.yz * SHRINK, moments.w < 0.0 ? -moments.w : moments.w * SHRINK * SHRINK);
  return small;
}

vec4 regrown(vec4 small) { return vec4(small.x, small.yz * (1.0 / SHRINK), -small.w); }

// Merges the moments of two sets. The remainders keep the difference of the means accurate when it is far smaller than
// the means.
vec4 joined(vec4 a, vec4 b) {
  precise float distance = (b.y - a.y) + (b.z - a.z);
  float total = a.x + b.x, share = b.x / total;
  precise float shift = a.z + distance * share, mean = a.y + shift, remainder = shift - (mean - a.y);
  return vec4(total, is_nan(distance) ? a.y + b.y : mean, remainder, a.w + b.w + distance * share * distance * a.x);
}

// As `joined`, but also handles empty sets, and sums of squares that would overflow.
vec4 combine_moments(vec4 a, vec4 b) {
  vec4 both = joined(a, b);
  bool huge = a.w < 0.0 || b.w < 0.0 || both.w > MOST_SQUARES || is_nan(both.w);
  if (MAY_OVERFLOW && huge && a.x * b.x != 0.0) both = regrown(joined(shrunk(a), shrunk(b)));
  return b.x == 0.0 ? a : a.x == 0.0 ? b : both;
}
