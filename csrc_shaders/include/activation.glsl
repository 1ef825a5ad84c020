// Fused activations, numbered as in ops/activation.py. They compare and select, because min and max may drop NaN.
layout(constant_id = 90) const int ACTIVATION = 0;

const int RELU = 1, RELU1 = 2, RELU6 = 3, SILU = 4, GELU = 5, GELU_TANH = 6, HARDSWISH = 7, SIGMOID = 8;

float bounded(float x, float low, float high) { return x <= low ? low : x > high ? high : x; }

// The bound keeps exp finite; beyond it the result is below the smallest normal float.
float sigmoid(float x) { return x < -87.0 ? 0.0 : 1.0 / (1.0 + exp(-x)); }

// The normal distribution function, by formula 7.1.26 of Abramowitz and Stegun: within 1e-7.
float normal_cdf(float x) {
  float z = min(abs(x) * 0.70710678, 16.0), t = 1.0 / (1.0 + 0.3275911 * z);
  float series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
  float tail = 0.5 * series * exp(-z * z);
  return x < 0.0 ? tail : 1.0 - tail;
}

float activate(float x) {
  if (ACTIVATION == RELU) return x <= 0.0 ? 0.0 : x;
  if (ACTIVATION == RELU1) return bounded(x, -1.0, 1.0);
  if (ACTIVATION == RELU6) return bounded(x, 0.0, 6.0);
  if (ACTIVATION == SILU) return x * sigmoid(x);
  if (ACTIVATION == GELU) return x * normal_cdf(x);
  if (ACTIVATION == GELU_TANH) return x * sigmoid(x * (1.59576912 + 0.0713548163 * x * x));
  if (ACTIVATION == HARDSWISH) return x * (bounded(x + 3.0, 0.0, 6.0) / 6.0);
  if (ACTIVATION == SIGMOID) return is_nan(x) ? x : sigmoid(x);
  return x;
}

vec4 activate(vec4 x) { return vec4(activate(x.x), activate(x.y), activate(x.z), activate(x.w)); }
