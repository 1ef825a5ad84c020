// Divides the middle axis of a dense (outer, length, inner) among invocations, for reductions and normalisations.
// The axis is cut into segments. A "walk" is LANES invocations that read one segment together, in steps of LOADS vector
// loads each. If inner is 1, a vector lies along the axis. Otherwise it lies across the axis, and each of its elements
// is a separate "part" with its own result.
// The including file's push constants must have `source`, `segments`, `columns` (inner / VECTOR), `count` (the number
// of walks) and `length`.

layout(constant_id = 1) const int FROM = FLOAT32;
layout(constant_id = 2) const int TO = FLOAT32;
layout(constant_id = 3) const int VECTOR = 4;
layout(constant_id = 4) const int LOADS = 4;
layout(constant_id = 5) const int LANES = 1;  // a power of two, up to 256
layout(constant_id = 6) const bool COLUMNS = false;  // inner is above 1
layout(constant_id = 7) const bool RAGGED = false;  // aligned vectors reach into the neighbouring rows
layout(constant_id = 8) const bool WHOLE = false;  // one step reads the axis; only its last load can pass the end
layout(constant_id = 9) const bool SHORT = false;  // with WHOLE: any load can pass the end

const int PARTS = COLUMNS ? VECTOR : 1, ALONG = VECTOR / PARTS;
const int SPACING = COLUMNS ? THREADS / LANES : 1;  // the distance between a walk's lanes in the workgroup
// Lanes are combined in two rounds, NEAR at a time and then FAR.
const int NEAR = LANES <= 16 ? LANES : LANES <= 64 ? 8 : 16, FAR = LANES / NEAR;

bool live;  // false for a walk past the last, which repeats the first to reach the barriers, but stores nothing
int lane, outer, segment, column, inner, start;
uint skipped, first;
uvec4 loaded[LOADS];

// Sets the variables above for this invocation.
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

// Returns the position on the axis of element v of load i. Before a row's start it wraps around, so `inside` is false.
uint position(int i, int v) { return first + uint(i * LANES * ALONG + (COLUMNS ? 0 : v)) - skipped; }

// Whether any lane needs load i. It is the same for the whole launch, so skipping the others costs no divergence.
bool needed(int i) { return !SHORT || i == 0 || i * LANES * ALONG < length; }

bool always_inside(int i) { return WHOLE && !SHORT && i < LOADS - 1; }

bool inside(int i, int v) { return always_inside(i) || position(i, RAGGED ? v : 0) < uint(length); }

// Fills `loaded` for a step, counted from the start of the axis. A load past the end reads the first vector again.
void load_step(int step, int size) {
  first = uint(step * LOADS * LANES + lane) * uint(ALONG);
  Address from = advance(Address(source), start - int(skipped), size);
  UNROLLED(i, LOADS) if (needed(i)) {
    uint at = position(i, 0) + skipped;
    bool there = always_inside(i) || at < uint(length) + skipped;
    loaded[i] = load(advance(from, there ? int(at) * inner : 0, size), VECTOR * size);
  }
}

float element(int i, int v) { return unpack(loaded[i], v, FROM); }
