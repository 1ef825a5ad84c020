// Merges the partial results of attention with split keys, which are passed as `value` and laid out as job.glsl
// describes. An invocation computes four columns of the result.
#version 460
#define CHUNK 4
#include "attention/job.glsl"

vec4 read(int row, int column) {
  return uintBitsToFloat(load(advance(Address(value), part_index(row, column), 4), 16));
}

void main() {
  uint rest = item_index();
  int column = 4 * split(rest, PART / 4 - 1), row = int(rest % uint(queries));
  if (rest / uint(queries) >= uint(batches)) return;
  batch = int(rest / uint(queries));
  locate_batch();
  float peak = LOWEST, total = 0.0;
  vec4 sums = vec4(0);
  for (part = 0; part < SPLITS; part++) peak = max(peak, read(row, PART - 4).x);
  for (part = 0; part < SPLITS; part++) {
    vec4 own = read(row, PART - 4);
    total += weight(own.x, peak) * own.y;
    sums += weight(own.x, peak) * read(row, column);
  }
  store_result(row, column, sums * normalizer(total), vec4(0));
}
