// The divisor of average pooling. The including file's push constants must have height, width and fixed_divisor, which
// is 0 if the divisor is not overridden.
layout(constant_id = 20) const bool COUNT_PADDING = false;

// Returns 1 / divisor for the window whose top left is `corner`, as (x, y).
float mean_share(ivec2 corner) {
  ivec2 margin = ivec2(COUNT_PADDING ? PADDING_W : 0, COUNT_PADDING ? PADDING_H : 0);
  vec2 sides = vec2(min(corner + ivec2(KERNEL_W, KERNEL_H), ivec2(width, height) + margin) - max(corner, -margin));
  return 1.0 / (fixed_divisor != 0.0 ? fixed_divisor : sides.x * sides.y);
}
