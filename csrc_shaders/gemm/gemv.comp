// A single row times a matrix: result[batch, n] = sum over k of A[batch, k] * B[batch, n, k]. This is memory-bound, so
// B is read once, in vectors, with no tiles. A team of LANES invocations shares each sum, and adds its parts as a tree.
#version 460
#include "include/common.glsl"

layout(constant_id = 1) const bool ALONG = true;  // B has stride 1 along k; if false, along n
layout(constant_id = 2) const int VECTOR = 4;  // elements per load of B, and of A if ALONG
layout(constant_id = 3) const int LANES = 32;  // a power of two
layout(constant_id = 4) const int LOADS = 4;  // loads in flight

layout(push_constant) uniform Arguments {
  Source a, b, zeros;
  Target target;
  Divisor columns;  // n / OWN
  int k, batches, splits, b_pitch, a_batch_stride, b_batch_stride;
};

#include "gemm/epilogue.glsl"

const int OWN = ALONG ? 1 : VECTOR, DEEP = ALONG ? VECTOR : 1;  // a load's extent along n and along k
const int TEAMS = THREADS / LANES, SPACING = ALONG ? 1 : TEAMS;
shared float parts[OWN * THREADS];

void main() {
  uint self = gl_LocalInvocationID.x, lane = self / SPACING % LANES, rest = group_index();
  int part = PARTIAL ? split(rest, splits) : 0, n = int(columns.x) * OWN;
  rest = rest * TEAMS + (ALONG ? self / LANES : self % TEAMS);
  bool live = rest < uint(batches) * columns.x;
  if (!live) rest = 0u;
  int column = split(rest, columns) * OWN, batch = int(rest);
  Address row = advance(Address(a), batch * a_batch_stride, SIZE);
  Address matrix = advance(Address(b), batch * b_batch_stride + column * (ALONG ? b_pitch : 1), SIZE);

  float sums[OWN];
  UNROLLED(i, OWN) sums[i] = 0.0;
  const uint STEP = LOADS * LANES * DEEP;
  for (uint first = part * STEP + lane * DEEP; first < uint(k); first += splits * STEP) {
    uvec4 left[LOADS], right[LOADS];
    UNROLLED(i, LOADS) {
      uint depth = first + i * LANES * DEEP;
      Address in_matrix = advance(matrix, int(depth) * (ALONG ? 1 : b_pitch), SIZE);
      left[i] = load(depth < uint(k) ? advance(row, int(depth), SIZE) : Address(zeros), DEEP * SIZE);
      right[i] = load(depth < uint(k) ? in_matrix : Address(zeros), VECTOR * SIZE);
    }
    float recent[OWN];  // added separately, to shorten the sequence of additions into `sums`
    UNROLLED(i, OWN) recent[i] = 0.0;
    UNROLLED(i, LOADS) UNROLLED(v, VECTOR)
      recent[v % OWN] += unpack(left[i], v % DEEP, TYPE) * unpack(right[i], v, TYPE);
    UNROLLED(i, OWN) sums[i] += recent[i];
  }

  UNROLLED(round, findMSB(LANES)) {
    uint remaining = LANES >> round + 1;
    UNROLLED(i, OWN) if (lane >= remaining && lane < 2 * remaining) parts[i * THREADS + self] = sums[i];
    barrier();
    UNROLLED(i, OWN) if (lane < remaining) sums[i] += parts[i * THREADS + self + remaining * SPACING];
  }
  if (live && lane == 0) {
    UNROLLED(i, OWN) {
      Place place = Place(batch * n + column + i, batch, column + i, true);
      store_sums(place, vec4(sums[i]), preload(place.column), operand_at(place), part, batches * n);
    }
  }
}
