// What the two shaders of the merge sort share. They sort records: an unsigned key, and the index of the element that
// it stands for. A workgroup holds a tile of them in shared memory, and each invocation ITEMS of them in registers.
// Between launches the keys and the indices are in two arrays, each a dense (rows, length).

layout(constant_id = 1) const int TYPE = FLOAT32;  // of the elements, which may also be fp64
layout(constant_id = 2) const bool FINAL = true;   // write the elements and int64 indices, and not records
layout(constant_id = 4) const bool KEYS = true;    // write the elements or keys as well as the indices

const int ITEMS = 8, TILE = THREADS * ITEMS;
const int SIZE = SIZE_OF(TYPE), KEY_SIZE = SIZE == 8 ? 8 : 4;
const bool WIDE = SIZE == 8;

// The key's high word, its low word if it is WIDE, and the index.
#define Record uvec3

// A gap after every 32 words puts the invocations' runs of ITEMS in different banks.
const int PITCH = TILE + TILE / 32;
shared uint tile[(WIDE ? 3 : 2) * PITCH];
Record held[ITEMS];

void put(int slot, Record record) {
  int at = slot + (slot >> 5);
  tile[at] = record.x;
  tile[PITCH + at] = record.z;
  if (WIDE) tile[(WIDE ? 2 : 0) * PITCH + at] = record.y;
}

Record get(int slot) {
  int at = slot + (slot >> 5);
  return Record(tile[at], WIDE ? tile[(WIDE ? 2 : 0) * PITCH + at] : 0u, tile[PITCH + at]);
}

// The slot of item `i` when adjacent invocations take adjacent slots, as they do to read and write memory.
int striped(int i) { return i * THREADS + int(gl_LocalInvocationID.x); }

bool precedes(Record a, Record b) { return WIDE && a.x == b.x ? a.y < b.y : a.x < b.x; }

Record load_record(int at) {
  uvec2 key = load(advance(Address(keys), at, KEY_SIZE), KEY_SIZE).xy;
  return Record(key, load(advance(Address(indices), at, 4), 4).x);
}

// Merges two sorted runs of the tile, which start at slots `a` and `b`, and holds the records from number `first` on.
// Ties go to run `a`. What it holds past the end of both runs is arbitrary.
void merge(int a, int a_length, int b, int b_length, int first) {
  int low = max(first - b_length, 0), high = min(first, a_length);
  while (low < high) {  // finds how many of the earlier records come from `a`
    int middle = low + high >> 1;
    if (precedes(get(b + first - 1 - middle), get(a + middle))) high = middle;
    else low = middle + 1;
  }
  int a_end = a + a_length, b_end = b + b_length;
  a += low;
  b += first - low;
  Record from_a = get(min(a, TILE - 1)), from_b = get(min(b, TILE - 1));
  UNROLLED(i, ITEMS) {
    bool take_b = b < b_end && (a >= a_end || precedes(from_b, from_a));
    held[i] = take_b ? from_b : from_a;
    a += take_b ? 0 : 1;
    b += take_b ? 1 : 0;
    Record next = get(min(take_b ? b : a, TILE - 1));
    from_a = take_b ? from_a : next;
    from_b = take_b ? next : from_b;
  }
}

// Returns the offset of a row's element in a dense (outer, count, inner), whose rows run along the middle axis.
int element_at(uint row, int position, int count) {
  int column = split(row, inner);
  return (int(row) * count + position) * int(inner.x) + column;
}

// Writes each striped slot of the tile to its place: a row, and a position in it, which is negative to write nothing.
// Elements are read again from the source, because a key keeps neither the sign of a zero nor the bits of a NaN.
void write_tile(ivec2 places[ITEMS]) {
  uvec2 elements[ITEMS];
  UNROLLED(i, ITEMS) {
    held[i] = get(striped(i));
    int at = places[i].y < 0 ? 0 : element_at(uint(places[i].x), int(held[i].z), source_length);
    elements[i] = FINAL ? load(advance(Address(source), at, SIZE), SIZE).xy : held[i].xy;
  }
  const int FIRST_SIZE = FINAL ? SIZE : KEY_SIZE, INDEX_SIZE = FINAL ? 8 : 4;
  UNROLLED(i, ITEMS) if (places[i].y >= 0) {
    ivec2 place = places[i];
    int at = FINAL ? element_at(uint(place.x), place.y, target_length) : place.x * target_length + place.y;
    if (KEYS) store(advance(Address(target), at, FIRST_SIZE), FIRST_SIZE, uvec4(elements[i], 0, 0));
    store(advance(Address(target_indices), at, INDEX_SIZE), INDEX_SIZE, uvec4(held[i].z, 0, 0, 0));
  }
}
