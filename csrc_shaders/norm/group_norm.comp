// Group norm of a channels-last (samples, pixels, CHANNELS), whose pixels are PITCH apart. The target is dense.
// A workgroup holds a tile in registers: a "band" of GROUPS whole groups, by a "segment" of LANES * LOADS pixels.
// An invocation keeps to one vector of channels, which may lie in several groups, and so is cut into PARTS that do not.
//
// With both MEASURE and APPLY, one segment has all the pixels. With MEASURE alone, the target gets each tile's moments,
// as a dense (samples, groups, segments). With APPLY alone, `statistics` has `states` such moments for each group.
// A group that is too wide for a band counts as PIECES groups of MEMBERS channels, whose moments are adjacent.
// The epilogue's `inner` is the channel.
#version 460
#include "include/common.glsl"
#include "pointwise/epilogue.glsl"

layout(push_constant) uniform Arguments {
  Source source, statistics, weight, bias;
  Target target, means, scales;
  Divisor segments;
  int samples, pixels, sample_stride, states;
  float share, eps;
};

layout(constant_id = 1) const int FROM = FLOAT32;
layout(constant_id = 2) const int VECTOR = 4;
layout(constant_id = 3) const int PARTS = 1;
layout(constant_id = 4) const int LOADS = 4;
layout(constant_id = 5) const int CHANNELS = 4;
layout(constant_id = 6) const int PITCH = 4;
layout(constant_id = 7) const int MEMBERS = 4;
layout(constant_id = 8) const int GROUPS = 1;  // at most THREADS
layout(constant_id = 9) const int PIECES = 1;
layout(constant_id = 14) const bool MEASURE = true;
layout(constant_id = 15) const bool APPLY = true;

#include "norm/affine.glsl"

const int SIZE = SIZE_OF(FROM), ALL_GROUPS = CHANNELS / MEMBERS, BANDS = (ALL_GROUPS + GROUPS - 1) / GROUPS;
const int WIDTH = GROUPS * MEMBERS / VECTOR, LANES = THREADS / WIDTH;  // THREADS is a multiple of WIDTH
const int PART = VECTOR / PARTS, SPAN = MEMBERS / PART;  // the channels in a part, and the parts in a group

shared vec4 partial[MEASURE ? PARTS * THREADS : THREADS];  // rows of moments, with one for each of the band's groups
uvec4 loaded[LOADS];
uint first_pixel;

uint pixel_of(int i) { return first_pixel + uint(i * LANES); }
bool inside(int i) { return pixel_of(i) < uint(pixels); }

#define EACH UNROLLED(i, LOADS) if (inside(i)) UNROLLED(v, PART)

// Returns the moments of one part of the loaded vectors, times `unit`.
vec4 moments_of(int part, float unit) {
  float terms = 0.0, mean = 0.0;
  vec2 sums = vec2(0);
  UNROLLED(i, LOADS) terms += inside(i) ? float(PART) : 0.0;
  float each = 1.0 / max(terms, 1.0);
  EACH mean += unpack(loaded[i], part * PART + v, FROM) * (unit * each);
  EACH {
    precise float deviation = unpack(loaded[i], part * PART + v, FROM) * unit - mean;
    sums += vec2(deviation, deviation * deviation);
  }
  if (MAY_OVERFLOW && unit == 1.0 && sums.y > MOST_SQUARES) sums.y = NOT_A_NUMBER;
  return moments_around(mean, sums, terms, each);
}

// Merges the first `rows` rows of `partial` into the first. A round writes only rows that no other invocation reads.
void merge_rows(int rows) {
  barrier();
  while (rows > 1) {
    int kept = (rows + 1) >> 1;
    for (int at = int(gl_LocalInvocationID.x); at < (rows - kept) * GROUPS; at += THREADS)
      partial[at] = combine_moments(partial[at], partial[at + kept * GROUPS]);
    rows = kept;
    barrier();
  }
}

void main() {
  uint rest = group_index(), lane = gl_LocalInvocationID.x, row = lane;
  int first_group = split(rest, BANDS) * GROUPS, segment = split(rest, segments), image = int(rest);
  if (image >= samples) return;
  int column = split(lane, WIDTH), channel = first_group * MEMBERS + column * VECTOR;
  bool live = channel < CHANNELS;  // the last band may be narrower
  if (!live) channel = 0;
  first_pixel = uint(segment * LOADS * LANES) + lane;
  Address from = advance(Address(source), image * sample_stride + channel, SIZE);
  UNROLLED(i, LOADS) loaded[i] = load(advance(from, inside(i) ? int(pixel_of(i)) * PITCH : 0, SIZE), VECTOR * SIZE);
  uvec4 weights = parameters(weight, channel, VECTOR, WEIGHT), biases = parameters(bias, channel, VECTOR, BIAS);

  // For reading and writing moments, the invocations form rows as `partial` does.
  int self = int(gl_LocalInvocationID.x), group = first_group + split(row, GROUPS);
  int index = image * (ALL_GROUPS / PIECES) + group / PIECES;
  if (MEASURE) {
    UNROLLED(p, PARTS) {
      vec4 moments = moments_of(p, 1.0);
      if (MAY_OVERFLOW && is_nan(moments.w)) moments = regrown(moments_of(p, SHRINK));
      uint owner = uint(column * PARTS + p);
      int place = split(owner, SPAN);
      partial[(place * LANES + int(lane)) * GROUPS + int(owner)] = moments;
    }
  } else {
    vec4 moments = vec4(0);
    for (int state = int(row); state < states && group < ALL_GROUPS; state += THREADS / GROUPS) {
      uvec4 bits = load(advance(Address(statistics), index * states + state, 16), 16);
      moments = combine_moments(moments, uintBitsToFloat(bits));
    }
    partial[self] = moments;
  }
  merge_rows(MEASURE ? LANES * SPAN : min(states, THREADS / GROUPS));
  if (row == 0u && group < ALL_GROUPS) {
    int at = (image * ALL_GROUPS + group) * int(segments.x) + segment;
    if (!APPLY) store(advance(Address(target), at, 16), 16, floatBitsToUint(partial[self]));
    if (SAVED != 0 && segment == 0 && IS_MULTIPLE(group, PIECES)) save_statistics(index, factors_of(partial[self]));
  }
  if (!APPLY || !live) return;

  vec3 factors[PARTS];
  UNROLLED(p, PARTS) factors[p] = factors_of(partial[uint(column * PARTS + p) / uint(SPAN)]);
  Preloaded first = preload_half(channel, 0), second = preload_half(channel, 1);
  UNROLLED(i, LOADS) if (inside(i)) {
    vec4 values[2] = {vec4(0), vec4(0)};
    UNROLLED(v, VECTOR)
      values[v / 4][v % 4] = normalized(unpack(loaded[i], v, FROM), factors[v / PART], weights, biases, v);
    int outer = image * pixels + int(pixel_of(i));
    finish(values, first, second, channel, outer, outer * CHANNELS + channel);
  }
}
