// Samples an image or a volume at the points of a grid. The input has any strides, and the result is contiguous.
// An invocation locates one point, and then samples up to `run` channels there, LANES at a time. Vectors are (x, y, z).
#version 460
#include "include/common.glsl"
#include "spatial/cubic.glsl"

const int ZEROS = 0, BORDER = 1, REFLECTION = 2;

layout(constant_id = 1) const int TYPE = FLOAT32;
layout(constant_id = 2) const int SIDES = 2;  // spatial dimensions: 2 or 3
layout(constant_id = 3) const int TAPS = 2;  // input pixels read along each axis: 1, 2 or 4
layout(constant_id = 4) const int PADDING = ZEROS;
layout(constant_id = 5) const bool ALIGN_CORNERS = false;
layout(constant_id = 6) const int LANES = 1;  // at most 4
layout(constant_id = 7) const bool ADJACENT = false;  // one load reads all the lanes

layout(push_constant) uniform Arguments {
  Source source, grid;
  Target target;
  Divisor points, runs;
  int sizes[3], strides[3], batch_stride, channel_stride;
  int grid_strides[3];  // between batches, points and coordinates
  int channels, run;
  uint count;
};

const int SIZE = SIZE_OF(TYPE), TAPS_Z = SIDES == 3 ? TAPS : 1;

// The taps along one axis. Every offset is inside the input, even that of a tap which is not.
struct Taps { ivec4 offsets; bvec4 inside; vec4 weights; bool undefined; };

bool is_finite(float x) { return (floatBitsToUint(x) & 0x7FFFFFFFu) < 0x7F800000u; }

// Moves a position into the image, unless the padding is zeros. One with no such place goes where the CPU puts it.
float padded(float position, float size) {
  if (PADDING == ZEROS) return position;
  if (PADDING == BORDER ? is_nan(position) : !is_finite(position)) return SIDES == 2 ? 0.0 : size - 1.0;
  if (PADDING == REFLECTION) {
    float edge = ALIGN_CORNERS ? 0.0 : -0.5, period = max(2.0 * (ALIGN_CORNERS ? size - 1.0 : size), 1.0);
    float away = abs(position - edge), rest = abs(away - trunc(away / period) * period);
    position = min(rest, abs(period - rest)) + edge;
  }
  return clamp(position, 0.0, size - 1.0);
}

Taps taps(Address point, int axis) {
  float coordinate = unpack(load(advance(point, axis * grid_strides[2], SIZE), SIZE), 0, TYPE), size = sizes[axis];
  precise float position = ALIGN_CORNERS ? rounded_product(coordinate + 1.0, 0.5 * (size - 1.0))
                                         : fma(coordinate + 1.0, 0.5 * size, -0.5);
  if (TAPS < 4) position = padded(position, size);
  Taps found;
  found.undefined = !is_finite(position);
  if (found.undefined) position = -4.0;
  float whole = TAPS == 1 ? roundEven(position) : floor(position), t = position - whole;
  found.weights = TAPS == 4 ? vec4(far(1.0 + t), near(t), near(1.0 - t), far(2.0 - t)) : vec4(1.0 - t, t, 0, 0);
  UNROLLED(i, TAPS) {
    float pixel = TAPS == 4 ? padded(whole + float(i - 1), size) : whole + float(i);
    int place = int(clamp(pixel, -1.0, 2147483520.0));
    found.inside[i] = uint(place) < uint(sizes[axis]);
    found.offsets[i] = clamp(place, 0, sizes[axis] - 1) * strides[axis];
  }
  return found;
}

// Loads LANES channels of one pixel.
vec4 pixel_at(Address at) {
  if (ADJACENT) return unpack4(load(at, LANES * SIZE), 0, TYPE);
  vec4 values = vec4(0);
  UNROLLED(lane, LANES) values[lane] = unpack(load(advance(at, lane * channel_stride, SIZE), SIZE), 0, TYPE);
  return values;
}

void main() {
  uint batch = item_index();
  if (batch >= count) return;
  int point = split(batch, points), first = split(batch, runs) * run;
  Address coordinates = advance(Address(grid), int(batch) * grid_strides[0] + point * grid_strides[1], SIZE);
  Taps x = taps(coordinates, 0), y = taps(coordinates, 1), z = Taps(ivec4(0), bvec4(true), vec4(1), false);
  if (SIDES == 3) z = taps(coordinates, 2);
  bool undefined = SIDES == 2 && TAPS > 1 && (x.undefined || y.undefined);  // the CPU's other kernels give 0
  int end = first + min(run, channels - first);
  for (int channel = first; channel < end; channel += LANES) {
    Address image = advance(Address(source), int(batch) * batch_stride + channel * channel_stride, SIZE);
    vec4 sums = vec4(0);
    UNROLLED(k, TAPS_Z) UNROLLED(j, TAPS) UNROLLED(i, TAPS) {
      vec4 values = pixel_at(advance(image, x.offsets[i] + y.offsets[j] + z.offsets[k], SIZE));
      if (!(x.inside[i] && y.inside[j] && z.inside[k])) values = vec4(0);
      sums = TAPS == 1 ? values : sums + x.weights[i] * y.weights[j] * z.weights[k] * values;
    }
    if (undefined) sums = vec4(NOT_A_NUMBER);
    UNROLLED(lane, LANES) {
      int to = (int(batch) * channels + channel + lane) * int(points.x) + point;
      store(advance(Address(target), to, SIZE), SIZE, pack(vec4(sums[lane], 0, 0, 0), vec4(0), TYPE));
    }
  }
}
