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
