// Interleaves the phases of a transposed convolution, which ops/conv/conv_transpose.py explains. Each axis has long and
// short phases, so there are up to four sources. Their channels are (group, vertical phase, horizontal phase, output).
// A pixel that no phase reaches gets only the bias. An invocation writes VECTOR adjacent elements, through an epilogue.
// All tensors are dense: NCHW if PLANAR, and otherwise channels_last. The latter result may have a gap after each pixel.
#version 460
#include "include/common.glsl"
#include "pointwise/epilogue.glsl"

layout(constant_id = 1) const int TYPE = FLOAT32;
layout(constant_id = 2) const int VECTOR = 1;
layout(constant_id = 3) const bool PLANAR = false;
layout(constant_id = 4) const bool BIAS = false;
// COMMON is gcd(STRIDE, DILATION), and INVERSE is the inverse of DILATION / COMMON modulo STRIDE / COMMON.
// The first LONG of the PHASES phases are long.
#define AXIS(A, id)                                       \
  layout(constant_id = id) const int STRIDE_##A = 1;      \
  layout(constant_id = id + 1) const int DILATION_##A = 1; \
  layout(constant_id = id + 2) const int COMMON_##A = 1;  \
  layout(constant_id = id + 3) const int INVERSE_##A = 0; \
  layout(constant_id = id + 4) const int LONG_##A = 1;    \
  layout(constant_id = id + 5) const int PHASES_##A = 1;
AXIS(H, 10)
AXIS(W, 20)

layout(push_constant) uniform Arguments {
  Source long_long, long_short, short_long, short_short, bias;
  Target target;
  Divisor outputs, group_count, out_width, out_height;  // the fastest of these dimensions counts vectors
  ivec2 heights, widths;  // of the sources for the long (x) and the short (y) phases
  int top, left, gap;
  uint count;
};

#include "include/finish.glsl"

const int SIZE = SIZE_OF(TYPE), PIXELS = PLANAR ? VECTOR : 1, LANES = VECTOR / PIXELS;

// Where a result pixel comes from along one axis: number `phase` of the `phases` long or short ones, and position `at`
// of that source's `size`.
struct Place { bool reached, is_long; int phase, phases, at, size; };

Place place(uint pixel, ivec2 sizes, uint stride, int dilation, uint factor, uint inverse, int longs, int phases) {
  uint period = stride / factor;
  int phase = int(pixel / factor % period * inverse % period), rest = int(pixel) - phase * dilation;
  bool is_long = longs == phases || phase < longs;
  int at = int(uint(rest) / stride), size = is_long ? sizes.x : sizes.y;
  bool reached = pixel % factor == 0u && phase < phases && rest >= 0 && at < size;
  return Place(reached, is_long, is_long ? phase : phase - longs, is_long ? longs : phases - longs, at, size);
}
#define PLACE(A, pixel, sizes) place(pixel, sizes, STRIDE_##A, DILATION_##A, COMMON_##A, INVERSE_##A, LONG_##A, PHASES_##A)

void main() {
  uint batch = item_index();
  if (batch >= count) return;
  int x, y, own = int(outputs.x) * LANES;
  if (PLANAR) x = split(batch, out_width) * VECTOR, y = split(batch, out_height);
  int lane = split(batch, outputs) * LANES, group = split(batch, group_count);
  int row = PLANAR ? 0 : int(batch), first = int(item_index()) * VECTOR;
  if (!PLANAR) x = split(batch, out_width), y = split(batch, out_height);
  Place down = PLACE(H, y + top, heights);
  Address unreached = advance(Address(bias), BIAS ? group * own + lane : 0, SIZE);
  uvec4 result = uvec4(0);
  UNROLLED(pixel, PIXELS) {
    Place across = PLACE(W, x + pixel + left, widths);
    int each = down.phases * across.phases * own, channels = int(group_count.x) * each, area = down.size * across.size;
    int channel = group * each + (down.phase * across.phases + across.phase) * own + lane;
    int at = down.at * across.size + across.at;
    at = PLANAR ? (int(batch) * channels + channel) * area + at : (int(batch) * area + at) * channels + channel;
    Address source = down.is_long ? across.is_long ? Address(long_long) : Address(long_short)
                                  : across.is_long ? Address(short_long) : Address(short_short);
    uvec4 bits = load(down.reached && across.reached ? advance(source, at, SIZE) : unreached, LANES * SIZE);
    if (PLANAR) set_item(result, pixel, SIZE, bits);
    else result = bits;
  }
  vec4 values[2] = {unpack4(result, 0, TYPE), VECTOR > 4 ? unpack4(result, 1, TYPE) : vec4(0)};
  finish_at(values, PLANAR ? first : group * own + lane, row, first + row * gap);
}
