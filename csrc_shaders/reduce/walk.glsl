// How reductions and normalisations cover the middle axis of a dense (outer, length, inner).
// The axis is cut into segments. LANES invocations walk one segment together, in steps of LOADS loads each.
// A vector lies along the axis where inner is 1, and otherwise across it, with a PART for each of its elements.
// The includer's push constants have `source`, `segments`, `columns` (inner / VECTOR), `count` (walks) and `length`.

layout(constant_id = 1) const int FROM = FLOAT32;
layout(constant_id = 2) const int TO = FLOAT32;
layout(constant_id = 3) const int VECTOR = 4;
layout(constant_id = 4) const int LOADS = 4;
layout(constant_id = 5) const int LANES = 1;  // a power of two, up to 256
layout(constant_id = 6) const bool COLUMNS = false;  // inner is above 1
layout(constant_id = 7) const bool RAGGED = false;  // aligned vectors reach into the neighbours of a row
layout(constant_id = 8) const bool WHOLE = false;  // one step covers the axis, and only its last load can pass the end

const int PARTS = COLUMNS ? VECTOR : 1, ALONG = VECTOR / PARTS;
const int SPACING = COLUMNS ? THREADS / LANES : 1;  // of a walk's lanes in the workgroup
// Lanes are combined in two rounds, NEAR at a time and then FAR.
const int NEAR = LANES <= 16 ? LANES : LANES <= 64 ? 8 : 16, FAR = LANES / NEAR;

bool live;  // walks past the last repeat the first, since they must reach the barriers, but store nothing
int lane, outer, segment, column, inner, start;
uint skipped, first;
uvec4 loaded[LOADS];

void begin_walk() {
  uint self = gl_LocalInvocationID.x, walks = uint(THREADS / LANES);
  uint rest = group_index() * walks + (COLUMNS ? self % walks : self / uint(LANES));
  lane = int(COLUMNS ? self / walks : self % uint(LANES));
  live = rest < count;
  if (!live) rest = 0u;
  inner = COLUMNS ? int(columns.x) * VECTOR : 1;
  column = COLUMNS ? split(rest, columns) * VECTOR : 0;
  segment = WHOLE ? 0 : split(rest, segments);
  outer = int(rest);
  start = outer * length * inner + column;
  skipped = RAGGED ? uint(start) % uint(VECTOR) : 0u;
}

// Where on the axis element v of load i lies. Before the start of a row it wraps around, and so is not inside.
uint position(int i, int v) { return first + uint(i * LANES * ALONG + (COLUMNS ? 0 : v)) - skipped; }

bool inside(int i, int v) { return (WHOLE && i < LOADS - 1) || position(i, RAGGED ? v : 0) < uint(length); }

// `step` counts from the start of the axis. A load past the end reads the first vector again.
void load_step(int step, int size) {
  first = uint(step * LOADS * LANES + lane) * uint(ALONG);
  Address from = advance(Address(source), start - int(skipped), size);
  UNROLLED(i, LOADS) {
    uint at = position(i, 0) + skipped;
    bool there = (WHOLE && i < LOADS - 1) || at < uint(length) + skipped;
    loaded[i] = load(advance(from, there ? int(at) * inner : 0, size), VECTOR * size);
  }
}

float element(int i, int v) { return unpack(loaded[i], v, FROM); }
