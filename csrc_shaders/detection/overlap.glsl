// Decides whether two boxes overlap by more than the threshold, exactly as torchvision's CPU kernel does in fp32.
// The including file's push constants must have `boxes`, which is dense and aligned, `count` and `midpoint`.

layout(constant_id = 1) const int TYPE = FLOAT32;

// Loads a box as (x1, y1, x2, y2). An index past the end gives the last one.
vec4 box_at(uint index) {
  int bytes = 4 * SIZE_OF(TYPE);
  return unpack4(load(advance(Address(boxes), int(min(index, count - 1u)), bytes), bytes), 0, TYPE);
}

float area_of(vec4 box) {
  precise vec2 sides = box.zw - box.xy;
  return rounded_product(sides.x, sides.y);
}

// Whether a / b rounds to more than the threshold, for positive a and b. A device's division is not exact, so this
// compares a with b * midpoint in integers. `midpoint` is x * 2^y, halfway from the threshold to the next fp32, with x
// of 25 bits, or 0 if the threshold is negative.
bool exceeds(float a, float b) {
  uvec2 bits = floatBitsToUint(vec2(a, b)), significands = bits & 0x7FFFFFu | 0x800000u;
  int shift = clamp(int(bits.x >> 23) - int(bits.y >> 23) - midpoint.y, 23, 26);  // beyond these the answer is the same
  uvec2 left = uvec2(significands.x << shift, significands.x >> 32 - shift);
  uvec2 right = wide_product(significands.y, uint(midpoint.x));
  return left.y > right.y || left.y == right.y && left.x > right.x;
}

// A NaN coordinate may get lost in `min` and `max`, but reaches the union through its box's area.
bool overlaps(vec4 a, float a_area, vec4 b, float b_area) {
  precise vec2 sides = max(min(a.zw, b.zw) - max(a.xy, b.xy), 0.0);
  float intersection = rounded_product(sides.x, sides.y);
  if (intersection == 0.0 && midpoint.x != 0) return false;
  precise float united = a_area + b_area - intersection;
  if (is_nan(united) || united == 0.0) return false;
  return midpoint.x == 0 || floatBitsToUint(united) < 0x7F800000u && exceeds(intersection, united);
}
