// The mean and spread of some numbers, as a vec4: their count, their mean as a rounded value and a remainder, and the
// sum of their squared deviations. Where that sum is negative, it is minus that of the numbers times SHRINK.

const float SHRINK = 1.0 / 4835703278458516698824704.0;  // 2^-82, so that no sum of squares overflows
const float MOST_SQUARES = 1e36;
const bool MAY_OVERFLOW = FROM != FLOAT16;

// From the sums of the deviations from a rough mean, and of their squares. Equal numbers give exactly no spread.
vec4 moments_around(float rough, vec2 sums, float terms, float share) {
  precise float mean = rough + sums.x * share, moved = mean - rough, remainder = (sums.x - moved * terms) * share;
  precise float squares = sums.y - sums.x * (moved + remainder);
  return vec4(terms, is_nan(sums.x) ? rough : mean, remainder, squares < 0.0 ? 0.0 : squares);
}

vec4 shrunk(vec4 moments) {
  precise vec4 small = vec4(moments.x, moments.yz * SHRINK, moments.w < 0.0 ? -moments.w : moments.w * SHRINK * SHRINK);
  return small;
}

vec4 regrown(vec4 small) { return vec4(small.x, small.yz * (1.0 / SHRINK), -small.w); }

// The remainders keep the distance between two means accurate when it is far smaller than they are.
vec4 joined(vec4 a, vec4 b) {
  precise float distance = (b.y - a.y) + (b.z - a.z);
  float total = a.x + b.x, share = b.x / total;
  precise float shift = a.z + distance * share, mean = a.y + shift, remainder = shift - (mean - a.y);
  return vec4(total, is_nan(distance) ? a.y + b.y : mean, remainder, a.w + b.w + distance * share * distance * a.x);
}

vec4 combine_moments(vec4 a, vec4 b) {
  vec4 both = joined(a, b);
  bool huge = a.w < 0.0 || b.w < 0.0 || both.w > MOST_SQUARES || is_nan(both.w);
  if (MAY_OVERFLOW && huge && a.x * b.x != 0.0) both = regrown(joined(shrunk(a), shrunk(b)));
  return b.x == 0.0 ? a : a.x == 0.0 ? b : both;
}
