// The functions behind the activations.

// A clamp that propagates NaN. It compares and selects, because min and max may drop NaN.
float bounded(float x, float low, float high) { return x <= low ? low : x > high ? high : x; }

// The standard normal CDF, to within 1e-7, by formula 7.1.26 of Abramowitz and Stegun.
float normal_cdf(float x) {
  float z = min(abs(x) * 0.70710678, 16.0), t = 1.0 / (1.0 + 0.3275911 * z);
  float series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
  float tail = 0.5 * series * exp(-z * z);
  return x < 0.0 ? tail : 1.0 - tail;
}

// The same in half the instructions, to within 4e-6 of the tail up to |x| = 4.3, which is enough for an fp16 result.
// The polynomial is a minimax fit of the tail's logarithm, and keeps falling beyond that.
float quick_normal_cdf(float x) {
  float z = abs(x), high = 0.0083981169 + z * (-0.00089722255 + z * (5.6610534e-5 + z * -1.5440224e-6));
  float tail = exp2(-1.0 + z * (-1.1511977 + z * (-0.45861978 + z * (-0.053773386 + z * high))));
  return x < 0.0 ? tail : 1.0 - tail;
}
