// The activations that an epilogue can apply. At most one is on.
// They compare and select, because min and max may drop NaN.
layout(constant_id = 90) const bool RELU = false;
layout(constant_id = 91) const bool RELU1 = false;
layout(constant_id = 92) const bool RELU6 = false;
layout(constant_id = 93) const bool SILU = false;
layout(constant_id = 94) const bool GELU = false;
layout(constant_id = 95) const bool GELU_TANH = false;
layout(constant_id = 96) const bool HARDSWISH = false;
layout(constant_id = 97) const bool SIGMOID = false;

// A clamp that propagates NaN.
float bounded(float x, float low, float high) { return x <= low ? low : x > high ? high : x; }

// The cut-off keeps exp finite. Below it, the result is about the smallest normal float or less.
float sigmoid(float x) { return x < -87.0 ? 0.0 : 1.0 / (1.0 + exp(-x)); }

// The standard normal CDF, to within 1e-7, by formula 7.1.26 of Abramowitz and Stegun.
float normal_cdf(float x) {
  float z = min(abs(x) * 0.70710678, 16.0), t = 1.0 / (1.0 + 0.3275911 * z);
  float series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
  float tail = 0.5 * series * exp(-z * z);
  return x < 0.0 ? tail : 1.0 - tail;
}

float activate(float x) {
  if (RELU) return x <= 0.0 ? 0.0 : x;
  if (RELU1) return bounded(x, -1.0, 1.0);
  if (RELU6) return bounded(x, 0.0, 6.0);
  if (SILU) return x * sigmoid(x);
  if (GELU) return x * normal_cdf(x);
  if (GELU_TANH) return x * sigmoid(x * (1.59576912 + 0.0713548163 * x * x));
  if (HARDSWISH) return x * (bounded(x + 3.0, 0.0, 6.0) / 6.0);
  if (SIGMOID) return is_nan(x) ? x : sigmoid(x);
  return x;
}

vec4 activate(vec4 x) { return vec4(activate(x.x), activate(x.y), activate(x.z), activate(x.w)); }
