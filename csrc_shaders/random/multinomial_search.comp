// Draws samples with replacement: finds the first of a row's int64 running sums that is above a fraction of the last.
// The noise has that fraction for each sample, in units of 2^-53.
#version 460
#include "include/common.glsl"
#include "include/convert.glsl"

layout(push_constant) uniform Arguments {
  Source sums, noise;
  Target target;
  Divisor samples;  // for each row
  uint count;
  int length;
};

uvec2 integer_at(Address tensor, int index) { return load(advance(tensor, index, 8), 8).xy; }

void main() {
  uint row = item_index();
  if (row >= count) return;
  split(row, samples);
  int start = int(row) * length, low = 0, high = length - 1;
  uvec2 total = integer_at(Address(sums), start + high), drawn = integer_at(Address(noise), int(item_index()));
  uvec2 fraction = uvec2(drawn.x << 11, drawn.y << 11 | drawn.x >> 21);
  uvec2 goal = add64(wide_product(total.y, fraction.y), uvec2(wide_product(total.y, fraction.x).y, 0));
  goal = add64(goal, uvec2(wide_product(total.x, fraction.y).y, 0));
  while (low < high) {
    int middle = low + high >> 1;
    uvec2 sum = integer_at(Address(sums), start + middle);
    if (sum.y == goal.y ? sum.x > goal.x : sum.y > goal.y) high = middle;
    else low = middle + 1;
  }
  store(advance(Address(target), int(item_index()), 8), 8, uvec4(low, 0, 0, 0));
}
