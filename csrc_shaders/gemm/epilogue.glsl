// Stores a GEMM's sums, through the hooks of its epilogue. The including file's push constants must have `target`.
#include "pointwise/epilogue.glsl"

layout(constant_id = 80) const int TYPE = FLOAT32;  // of the factors
layout(constant_id = 84) const bool PARTIAL = false;  // k is split, and gemm_reduce.comp adds the partial sums
// The elements skipped after each row, if the result is a slice of the columns of a wider tensor.
layout(constant_id = 86) const int OUT_GAP = 0;

const int SIZE = SIZE_OF(TYPE);

// A long sequence of fp32 additions drifts. With CHAINED, a sum is added in shorter chains, and the fp32 target holds
// the total so far. The target is then read as well as written, so it needs references that are not `restrict`.
layout(constant_id = 85) const bool CHAINED = false;
bool chains_before = false, chains_after = false;
layout(buffer_reference, buffer_reference_align = 4) buffer Kept { float sum; };
layout(buffer_reference, buffer_reference_align = 16) buffer Kept4 { vec4 sums; };

// Stores OUT_VECTOR fp32 values through those references.
void keep(Address at, vec4 sums) {
  if (OUT_VECTOR == 4) Kept4(at).sums = sums;
  else UNROLLED(i, OUT_VECTOR) Kept(advance(at, i, 4)).sum = sums[i];
}

// Where OUT_VECTOR adjacent results go. `at` is their index in a dense result, and `row` counts the rows before theirs,
// in all batches. The indices must be valid even if the results are not `wanted`.
struct Place {
  int at, row, column;
  bool wanted;
};

int offset_of(Place place) { return place.at + place.row * OUT_GAP; }
uvec4 operand_at(Place place) { return load_ahead(place.column, place.row, offset_of(place)); }

// Applies the epilogue to the sums of a place, and returns the bits to store. `ahead` is from `operand_at`.
uvec4 finished(Place place, vec4 sums, Preloaded preloaded, uvec4 ahead) {
  return pack(apply_epilogue(sums, preloaded, ahead, place.column, place.row, offset_of(place)), vec4(0), OUT_TYPE);
}

void store_bits(Place place, int bytes, uvec4 bits) {
  Address to = advance(Address(target), offset_of(place), OUT_SIZE);
#ifdef SINK
  if (BRANCHLESS) {
    store(place.wanted ? to : SINK, bytes, bits);
    return;
  }
#endif
  if (place.wanted && CHAINED) keep(to, uintBitsToFloat(bits));
  else if (place.wanted) store(to, bytes, bits);
}

void store_results(Place place, vec4 sums, Preloaded preloaded, uvec4 ahead) {
  store_bits(place, OUT_VECTOR * OUT_SIZE, finished(place, sums, preloaded, ahead));
}

// As `store_results`, but stores raw sums if more chains follow or k is split. With a split, the target is several
// dense tensors of `total` elements, and the sums go to number `part`.
void store_sums(Place place, vec4 sums, Preloaded preloaded, uvec4 ahead, int part, int total) {
  Address raw = advance(Address(target), PARTIAL ? part * total + place.at : offset_of(place), 4);
  if (CHAINED && chains_before && place.wanted) {
    if (OUT_VECTOR == 4) sums += Kept4(raw).sums;
    else UNROLLED(i, OUT_VECTOR) sums[i] += Kept(advance(raw, i, 4)).sum;
  }
  if (!PARTIAL && !(CHAINED && chains_after)) store_results(place, sums, preloaded, ahead);
  else if (place.wanted) keep(raw, sums);
}
