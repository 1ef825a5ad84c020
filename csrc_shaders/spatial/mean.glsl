// The divisor of an average pool. The includer's push constants have height, width and fixed_divisor, or 0 for none.
layout(constant_id = 20) const bool COUNT_PADDING = false;

// What the sum of the window that starts at `corner`, as (x, y), is multiplied by.
float mean_share(ivec2 corner) {
  ivec2 margin = ivec2(COUNT_PADDING ? PADDING_W : 0, COUNT_PADDING ? PADDING_H : 0);
  vec2 sides = vec2(min(corner + ivec2(KERNEL_W, KERNEL_H), ivec2(width, height) + margin) - max(corner, -margin));
  return 1.0 / (fixed_divisor != 0.0 ? fixed_divisor : sides.x * sides.y);
}
