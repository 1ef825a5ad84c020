// One pass of a separable resize, which filters the middle axis of a dense (outer, length, inner). An invocation computes
// one position of that axis, for VECTOR adjacent elements of each of ROWS outer indices: at most 4 results in all.
// Floats are antialiased, with weights that are computed here. Integers are bytes, and take theirs from a table.
#version 460
#include "include/common.glsl"

layout(constant_id = 1) const int FROM = FLOAT32;
layout(constant_id = 2) const int TO = FLOAT32;
layout(constant_id = 3) const int VECTOR = 1;
layout(constant_id = 4) const int ROWS = 1;
layout(constant_id = 5) const bool CUBIC = false;

layout(push_constant) uniform Arguments {
  Source source, table;  // ops/spatial/byte_weights.py describes the table
  Target target;
  Divisor vectors, out_length;
  uint count;
  int outers, size, table_taps;
  float scale;
};

const int FRACTION_BITS = 22;  // of a weight in the table
const bool BYTES = !IS_FLOATING(FROM);

int entry(int row, int at) { return int(load(advance(Address(table), row * int(out_length.x) + at, 4), 4).x); }

// The triangle filter, or Keys' cubic with a = -0.5, for a distance that is not negative.
float filtered(float x) {
  if (!CUBIC) return max(1.0 - x, 0.0);
  return x < 1.0 ? (1.5 * x - 2.5) * x * x + 1.0 : x < 2.0 ? ((-0.5 * x + 2.5) * x - 4.0) * x + 2.0 : 0.0;
}

int position(float x) { return min(int(clamp(x, 0.0, 2147483520.0)), size); }

void main() {
  uint outer = item_index();
  if (outer >= count) return;
  int inner = int(vectors.x) * VECTOR, lane = split(outer, vectors) * VECTOR, at = split(outer, out_length);
  float centre = rounded_product(float(at) + 0.5, scale), stretch = max(scale, 1.0), shrink = 1.0 / stretch;
  float support = (CUBIC ? 2.0 : 1.0) * stretch;
  int first = BYTES ? clamp(entry(0, at), 0, size - table_taps) : position(centre - support + 0.5);
  int taps = BYTES ? table_taps : position(centre + support + 0.5) - first;
  ivec4 rows = ivec4(min(outer * ROWS + uvec4(0, 1, 2, 3), uint(outers - 1)));
  ivec4 wholes = ivec4(1 << FRACTION_BITS - 1);
  vec4 sums = vec4(0);
  float total = 0.0;
  for (int tap = 0; tap < taps; tap++) {
    int fixed_weight = BYTES ? entry(1 + tap, at) : 0;
    float weight = filtered(abs(float(first + tap) - centre + 0.5) * shrink);
    total += weight;
    UNROLLED(row, ROWS) {
      int from = (rows[row] * size + first + tap) * inner + lane;
      uvec4 bits = load(advance(Address(source), from, SIZE_OF(FROM)), VECTOR * SIZE_OF(FROM));
      UNROLLED(i, VECTOR) {
        if (BYTES) wholes[row * VECTOR + i] += fixed_weight * int(item_of(bits, i, SIZE_OF(FROM)).x);
        else sums[row * VECTOR + i] += weight * unpack(bits, i, FROM);
      }
    }
  }
  if (total != 0.0) sums /= total;
  wholes = clamp(wholes >> FRACTION_BITS, 0, 255);
  UNROLLED(row, ROWS) {
    uvec4 bytes = uvec4(0);
    vec4 floats = vec4(0);
    UNROLLED(i, VECTOR) {
      if (BYTES) set_item(bytes, i, SIZE_OF(TO), uvec4(wholes[row * VECTOR + i], 0, 0, 0));
      else floats[i] = sums[row * VECTOR + i];
    }
    Address to = advance(Address(target), (rows[row] * int(out_length.x) + at) * inner + lane, SIZE_OF(TO));
    if (outer * ROWS + row < uint(outers)) store(to, VECTOR * SIZE_OF(TO), BYTES ? bytes : pack(floats, vec4(0), TO));
  }
}
