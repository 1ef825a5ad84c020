// Handles the slowest dimensions of a strided iteration when the push constants have no room for them all.
// Each is given in specialization constants by ops/common/walk.py: a size, and a stride in each of up to three tensors.
// Fewer than 2^31 elements have at most 30 dimensions of size above 1, and push constants hold at least four.
layout(constant_id = 99) const int SLICE = 0;  // items in the faster dimensions, or 0 if there are no slow ones

#define EACH_SLOW(DO)                                                                       \
  DO(0) DO(1) DO(2) DO(3) DO(4) DO(5) DO(6) DO(7) DO(8) DO(9) DO(10) DO(11) DO(12) DO(13) \
  DO(14) DO(15) DO(16) DO(17) DO(18) DO(19) DO(20) DO(21) DO(22) DO(23) DO(24) DO(25)
#define DECLARE_SLOW(k)                                            \
  layout(constant_id = 100 + 4 * k) const int SLOW##k##_SIZE = 1;  \
  layout(constant_id = 101 + 4 * k) const int SLOW##k##_0 = 0;     \
  layout(constant_id = 102 + 4 * k) const int SLOW##k##_1 = 0;     \
  layout(constant_id = 103 + 4 * k) const int SLOW##k##_2 = 0;
EACH_SLOW(DECLARE_SLOW)

// Returns the offset in each tensor of the slice that holds `item`, and changes `item` to its index within that slice.
ivec3 slice_start(inout uint item) {
  ivec3 offsets = ivec3(0);
  if (SLICE == 0) return offsets;
  uint slice = item;
  item = uint(split(slice, SLICE));
#define ADD_SLOW(k) offsets += split(slice, SLOW##k##_SIZE) * ivec3(SLOW##k##_0, SLOW##k##_1, SLOW##k##_2);
  EACH_SLOW(ADD_SLOW)
  return offsets;
}
