// One pass of a forward FFT. A workgroup transforms LINES lines of POINTS points each, in shared memory.
// It is a mixed-radix decimation in time. The first stage reads from the source and stores in digit-reversed order, and
// each butterfly of the later ones overwrites only its own inputs.
// A transform that is too long for one pass is PARTS interleaved lines in each of several, as in Stockham's FFT, and
// the earlier passes have made transforms of DONE points. An inverse transform conjugates what it reads and writes.
#version 460
#include "include/common.glsl"
#include "include/convert.glsl"
#include "include/slices.glsl"

// What the two ends hold, as in ops/spectral/passes.py. A real transform's spectrum is symmetric.
const int COMPLEX = 0, REAL = 1;
const int HALF_SPECTRUM = 2;  // elements up to length / 2 alone
const int BOTH_HALVES = 3;    // a target that gets those elements, and their mirror images
const int CHIRP = 4;          // Bluestein's filter, which is computed instead of read
const int FILTERED = 5;       // a source that is multiplied by `weights` and conjugated, for the way back

layout(constant_id = 1) const int SOURCE = COMPLEX;
layout(constant_id = 2) const int TARGET = COMPLEX;
layout(constant_id = 3) const int POINTS = 1;
layout(constant_id = 4) const int LINES = 1;
layout(constant_id = 5) const int PARTS = 1;
layout(constant_id = 6) const int DONE = 1;
layout(constant_id = 7) const int RANK = 1;          // of the batch
layout(constant_id = 8) const bool PAIRED = false;   // a real transform of 2 * POINTS: two reals make each point
layout(constant_id = 9) const bool ALIGNED = false;  // a PAIRED source has its two reals in 8 aligned bytes
// Whether adjacent invocations take adjacent lines, instead of adjacent points, because those are closer in memory.
layout(constant_id = 10) const bool SOURCE_ACROSS = false;
layout(constant_id = 11) const bool TARGET_ACROSS = false;
// The two ends of Bluestein's algorithm, where a transform of `length` is padded to that of the passes, and cut back.
layout(constant_id = 12) const bool SOURCE_CHIRPED = false;
layout(constant_id = 13) const bool TARGET_CHIRPED = false;
layout(constant_id = 14) const int LARGEST = 1;  // of the radices
#define DECLARE_RADIX(s) layout(constant_id = 20 + s) const int RADIX##s = 1;
DECLARE_RADIX(0) DECLARE_RADIX(1) DECLARE_RADIX(2) DECLARE_RADIX(3) DECLARE_RADIX(4) DECLARE_RADIX(5) DECLARE_RADIX(6)

layout(push_constant) uniform Arguments {
  Source source, weights;
  Target target;
  uvec2 joining;  // 2^64 / (DONE * POINTS)
  Divisor sizes[2];
  int strides[6];    // in the source and the target, for each dimension of the batch
  uint chirping[3];  // 2^96 / (2 * length)
  uint count;        // lines
  int source_step, target_step, length;
  float source_sign, target_sign, scale;  // the signs multiply the imaginary parts
};

#include "spectral/roots.glsl"
#include "spectral/butterflies.glsl"

const int LANES = THREADS / LINES;  // invocations that read or write one line
const int PITCH = POINTS + POINTS / 16 + POINTS / 256 | 1;

shared vec2 points[LINES * PITCH];

// Returns where a point is in shared memory. The gaps spread power-of-two strides over the banks.
uint slot(uint line, uint point) { return line * PITCH + point + (point >> 4) + (point >> 8); }

// An invocation's share of one line: every LANES-th point from `lane`.
struct Share {
  uint line, lane, part;
  bool exists;
  ivec2 offsets;  // of the line's transform, in the source and the target
};

Share share(const bool across) {
  uint id = gl_LocalInvocationID.x, line = across ? id % LINES : id / LANES, rest = group_index() * LINES + line;
  bool exists = rest < count;
  uint part = uint(split(rest, PARTS));
  ivec2 offsets = slice_start(rest).xy;
  UNROLLED(dim, RANK) {
    int position = dim == RANK - 1 ? int(rest) : split(rest, sizes[dim & 1]);
    offsets += position * ivec2(strides[2 * dim], strides[2 * dim + 1]);
  }
  return Share(line, across ? id / LINES : id % LANES, part, exists, offsets);
}

// Returns exp(-pi i * index^2 / length).
vec2 chirp(int index) {
  uvec2 below = uvec2(wide_product(index, chirping[0]).y, 0);
  return root(turn_of(index, add64(multiply64(uvec2(chirping[1], chirping[2]), uvec2(index, 0)), below)));
}

vec2 load_complex(Address at, int offset) { return uintBitsToFloat(load(advance(at, offset, 8), 8).xy); }
float load_real(int offset) { return uintBitsToFloat(load(advance(Address(source), offset, 4), 4).x); }

// Returns element `index` of the transform whose source is at `start`.
vec2 element(int start, int index) {
  if (SOURCE == CHIRP) {
    int distance = min(index, PARTS * POINTS - index);
    return distance < length ? conjugate(chirp(distance)) : vec2(0);
  }
  if (SOURCE_CHIRPED && index >= length) return vec2(0);
  bool mirrored = SOURCE == HALF_SPECTRUM && !PAIRED && index > length - index;
  int offset = start + (mirrored ? length - index : index) * source_step;
  vec2 value = SOURCE == REAL ? vec2(load_real(offset), 0) : load_complex(Address(source), offset);
  value.y *= mirrored ? -source_sign : source_sign;
  if (SOURCE == HALF_SPECTRUM && (index == 0 || index == length - index)) value.y = 0.0;
  if (SOURCE == FILTERED) value = conjugate(times(value, load_complex(Address(weights), index)));
  return SOURCE_CHIRPED ? times(value, chirp(index)) : value;
}

// Relates the spectrum of 2 * POINTS reals to that of the same data as complex points, in either direction. Given one
// at k and at POINTS - k, it returns twice the other at both. From the reals' spectrum, all values are conjugated.
vec4 untangled(vec2 at_k, vec2 opposite, uint k) {
  vec2 even = at_k + conjugate(opposite);
  vec2 odd = times(times_minus_i(at_k - conjugate(opposite)), root(turn_of(k, 2 * POINTS)));
  return vec4(even + odd, conjugate(even - odd));
}

vec2 read_point(Share mine, int point) {
  int start = mine.offsets.x;
  if (PAIRED && SOURCE == REAL) {
    int offset = start + 2 * point * source_step;
    if (!ALIGNED) return vec2(load_real(offset), load_real(offset + source_step));
    return uintBitsToFloat(load(advance(Address(source), offset, 4), 8).xy);
  }
  vec2 value = element(start, int(mine.part) + point * PARTS);
  if (PAIRED) return untangled(value, element(start, POINTS - point), point).xy;
  return DONE > 1 ? times(value, root(turn_of(mine.part % DONE * point, joining))) : value;
}

// Moves the lowest digit of `from` to the low end of `to`.
void move_digit(inout uint from, inout uint to, const int radix) { to = to * radix + split(from, radix); }

void first_stage() {
  Share mine = share(SOURCE_ACROSS);
  if (!mine.exists) return;
  for (uint j = mine.lane; j < POINTS / RADIX0; j += LANES) {
    UNROLLED(r, RADIX0) v[r] = read_point(mine, int(j) + r * (POINTS / RADIX0));
    butterfly(RADIX0);
    uint rest = j, reversed = 0u;
    move_digit(rest, reversed, RADIX6);
    move_digit(rest, reversed, RADIX5);
    move_digit(rest, reversed, RADIX4);
    move_digit(rest, reversed, RADIX3);
    move_digit(rest, reversed, RADIX2);
    move_digit(rest, reversed, RADIX1);
    UNROLLED(r, RADIX0) points[slot(mine.line, reversed * RADIX0 + r)] = v[r];
  }
}

// Joins each `radix` adjacent transforms of `span` points into one.
void stage(const int radix, const int span) {
  uint lines = min(count - min(group_index() * LINES, count), LINES);
  for (uint item = gl_LocalInvocationID.x; item < lines * (POINTS / radix); item += THREADS) {
    uint line = item, k = split(line, span), first = split(line, POINTS / (radix * span)) * radix * span + k;
    EACH_POINT(r, radix) v[r] = points[slot(line, first + r * span)];
    twiddle(radix, turn_of(k, radix * span));
    butterfly(radix);
    EACH_POINT(r, radix) points[slot(line, first + r * span)] = v[r];
  }
  barrier();
}

void store_complex(int start, int index, vec2 value) {
  store(advance(Address(target), start + index * target_step, 8), 8, uvec4(floatBitsToUint(value), 0, 0));
}

// Writes element `index` of the transform whose target is at `start`, if the target has room for it.
void write_element(int start, int index, vec2 value) {
  const bool symmetric = TARGET == HALF_SPECTRUM || TARGET == BOTH_HALVES;
  if (symmetric ? index > length - index : TARGET_CHIRPED && index >= length) return;
  if (TARGET_CHIRPED) value = times(conjugate(value), chirp(index));
  value *= vec2(scale, scale * target_sign);
  uvec4 bits = uvec4(floatBitsToUint(value), 0, 0);
  bool own_mirror = symmetric && (index == 0 || index == length - index);
  if (TARGET != REAL) store_complex(start, index, own_mirror ? vec2(value.x, 0) : value);
  else if (PAIRED) store(advance(Address(target), start + 2 * index, 4), 8, bits);
  else store(advance(Address(target), start + index * target_step, 4), 4, bits);
  if (TARGET == BOTH_HALVES && !own_mirror) store_complex(start, length - index, conjugate(value));
}

void write_lines() {
  Share mine = share(TARGET_ACROSS);
  if (!mine.exists) return;
  if (PAIRED && SOURCE == REAL) {
    for (uint k = mine.lane; k <= POINTS / 2; k += LANES) {
      vec4 both = 0.5 * untangled(points[slot(mine.line, k)], points[slot(mine.line, k == 0u ? 0u : POINTS - k)], k);
      write_element(mine.offsets.y, int(k), both.xy);
      if (2u * k != POINTS) write_element(mine.offsets.y, POINTS - int(k), both.zw);
    }
    return;
  }
  uint first = mine.part / DONE * (DONE * POINTS) + mine.part % DONE;
  for (uint k = mine.lane; k < POINTS; k += LANES) {
    write_element(mine.offsets.y, int(first + k * DONE), points[slot(mine.line, k)]);
  }
}

void main() {
  first_stage();
  barrier();
  if (RADIX1 > 1) stage(RADIX1, RADIX0);
  if (RADIX2 > 1) stage(RADIX2, RADIX0 * RADIX1);
  if (RADIX3 > 1) stage(RADIX3, RADIX0 * RADIX1 * RADIX2);
  if (RADIX4 > 1) stage(RADIX4, RADIX0 * RADIX1 * RADIX2 * RADIX3);
  if (RADIX5 > 1) stage(RADIX5, RADIX0 * RADIX1 * RADIX2 * RADIX3 * RADIX4);
  if (RADIX6 > 1) stage(RADIX6, RADIX0 * RADIX1 * RADIX2 * RADIX3 * RADIX4 * RADIX5);
  write_lines();
}
