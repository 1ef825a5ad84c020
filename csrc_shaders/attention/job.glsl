// The arguments and helpers that the attention shaders share. Every tensor is (batch..., rows, columns) with any
// strides: a PITCH between rows and a STEP between columns. A workgroup's job is ROWS x COLUMNS of one result, from one
// of SPLITS ranges of keys.
//
// The softmax is online. A row's "peak" is its running maximum score, its "sums" add exp(score - peak) * value, and its
// "total" adds exp(score - peak). With several splits, the target is an fp32 (split, batch, query, PART), in which each
// row has its sums, and then its peak and its total.
#include "include/common.glsl"

// The strides of the three fastest batch dimensions are push constants, because they change with the sequence lengths.
layout(push_constant) uniform Arguments {
  Source query, key, value, mask, zeros;
  Target target;
  int query_strides[3], key_strides[3], value_strides[3], mask_strides[3], target_strides[3];
  int batches, queries, keys, mask_pitch;
  float scale;
};

layout(constant_id = 1) const int TYPE = FLOAT32;
layout(constant_id = 2) const int MASK_TYPE = 0;  // 0 for no mask
layout(constant_id = 3) const bool CAUSAL = false;
layout(constant_id = 4) const int DEPTH = 64;  // the head size of queries and keys
layout(constant_id = 5) const int WIDTH = 64;  // the head size of values
layout(constant_id = 6) const int VECTOR = 1;  // elements per access, for all tensors but the mask
layout(constant_id = 7) const int ROWS = 32;
layout(constant_id = 8) const int COLUMNS = 64;
layout(constant_id = 9) const int KEYS = 32;  // keys per tile
layout(constant_id = 10) const int SPLITS = 1;
layout(constant_id = 11) const int SIZE_0 = 1;  // the batch sizes, fastest first
layout(constant_id = 12) const int SIZE_1 = 1;
layout(constant_id = 13) const int SIZE_2 = 1;
layout(constant_id = 14) const int SIZE_3 = 1;
layout(constant_id = 15) const int SIZE_4 = 1;
layout(constant_id = 16) const int RANK = 1;  // batch dimensions; the slowest needs no size
// SPELLED_OUT gives the values of a matmul, a softmax and a matmul. FILL is `fill` of ops/attention/attention.py.
layout(constant_id = 70) const bool SPELLED_OUT = false;
layout(constant_id = 71) const uint FILL = 0u;  // as the bits of an fp32
// With TRIMMED, the word after the 16 bytes at `zeros` counts the keys to read. The mask hides all later ones.
layout(constant_id = 72) const bool TRIMMED = false;

// Declares a tensor's strides, and a function that returns the address of its matrix for the current batch.
#define LAYOUT_OF(NAME, name, id)                                                                            \
  layout(constant_id = id) const int NAME##_PITCH = 0;                                                       \
  layout(constant_id = id + 1) const int NAME##_STEP = 1;                                                    \
  layout(constant_id = id + 2) const int NAME##_STRIDE_3 = 0;                                                \
  layout(constant_id = id + 3) const int NAME##_STRIDE_4 = 0;                                                \
  layout(constant_id = id + 4) const int NAME##_STRIDE_5 = 0;                                                \
  Address name##_at(int size) {                                                                              \
    int fast = index[0] * name##_strides[0] + index[1] * name##_strides[1] + index[2] * name##_strides[2];   \
    int slow = index[3] * NAME##_STRIDE_3 + index[4] * NAME##_STRIDE_4 + index[5] * NAME##_STRIDE_5;         \
    return advance(Address(name), fast + slow, size);                                                        \
  }

int index[6];
LAYOUT_OF(QUERY, query, 40)
LAYOUT_OF(KEY, key, 45)
LAYOUT_OF(VALUE, value, 50)
LAYOUT_OF(MASK, mask, 55)
LAYOUT_OF(TARGET, target, 60)

const int SIZE = SIZE_OF(TYPE), MASK_SIZE = MASK_TYPE == 0 ? 2 : SIZE_OF(MASK_TYPE);
const int PART = (WIDTH + 3) / 4 * 4 + 4;
// A peak starts at LOWEST and not at -inf, so that a hidden key always has weight 0, and never NaN.
const float LOWEST = -3.4028234663852886e38, LOG2_E = 1.4426950408889634;

int batch, part, first_row, first_column, first_key, end_key;
Address query_base, key_base, value_base, mask_base;

int next_index(inout uint rest, int dim, int size) {
  return dim < RANK - 1 ? split(rest, size) : dim < RANK ? int(rest) : 0;
}

// Splits `batch` into `index`, which has one entry for each batch dimension.
void locate_batch() {
  uint rest = uint(batch);
  index[0] = next_index(rest, 0, SIZE_0);
  index[1] = next_index(rest, 1, SIZE_1);
  index[2] = next_index(rest, 2, SIZE_2);
  index[3] = next_index(rest, 3, SIZE_3);
  index[4] = next_index(rest, 4, SIZE_4);
  index[5] = next_index(rest, 5, 1);
}

// Sets this workgroup's rows, columns, keys and base addresses. Returns false if the workgroup is past the last job.
// Workgroups that read the same keys are consecutive, except that with CAUSAL the longest jobs start first.
bool locate_job() {
  uint rest = group_index(), tiles = (uint(queries) + ROWS - 1) / ROWS;
  first_column = split(rest, (WIDTH + COLUMNS - 1) / COLUMNS) * COLUMNS;
  part = split(rest, SPLITS);
  if (rest >= tiles * uint(batches)) return false;
  batch = int(CAUSAL ? rest % uint(batches) : rest / tiles);
  first_row = int(CAUSAL ? tiles - 1 - rest / uint(batches) : rest % tiles) * ROWS;
  end_key = CAUSAL ? min(keys, first_row + ROWS) : keys;
  if (TRIMMED) end_key = clamp(int(load(advance(Address(zeros), 4, 4), 4).x), 0, end_key);
  int span = (end_key + SPLITS * KEYS - 1) / (SPLITS * KEYS) * KEYS;
  first_key = part * span;
  if (SPLITS > 1) end_key = min(end_key, first_key + span);
  locate_batch();
  query_base = query_at(SIZE);
  key_base = key_at(SIZE);
  value_base = value_at(SIZE);
  mask_base = mask_at(MASK_SIZE);
  return true;
}

// Defines a function that loads `count` elements of a row. Those outside the matrix are zeros, with no branch.
#define FETCHER(name, count, vector, size, rows, columns, pitch, step)                                       \
  uvec4 fetch_##name(int row, int column) {                                                                  \
    uvec4 bits = uvec4(0);                                                                                   \
    UNROLLED(piece, (count) / (vector)) {                                                                    \
      int at = column + piece * (vector);                                                                    \
      Address address = advance(name##_base, row * (pitch) + at * (step), size);                             \
      bool inside = row < (rows) && at < (columns);                                                          \
      set_item(bits, piece, (vector) * (size), load(inside ? address : Address(zeros), (vector) * (size)));  \
    }                                                                                                        \
    return bits;                                                                                             \
  }

FETCHER(query, CHUNK, VECTOR, SIZE, queries, DEPTH, QUERY_PITCH, QUERY_STEP)
FETCHER(key, CHUNK, VECTOR, SIZE, end_key, DEPTH, KEY_PITCH, KEY_STEP)
FETCHER(value, CHUNK, VECTOR, SIZE, end_key, WIDTH, VALUE_PITCH, VALUE_STEP)

// Scores are scaled by log2(e) so that exp2 can be used, unless a mask is added: its lowest finite value would overflow
// on being scaled.
const bool ADDITIVE = MASK_TYPE != 0 && IS_FLOATING(MASK_TYPE);

float weight(float score, float peak) {
  return keep_nan(score - peak, exp2(ADDITIVE ? (score - peak) * LOG2_E : score - peak));
}

// Applies an additive mask. Spelled out, the sum is rounded, so that a huge term swamps the score as in eager mode.
float masked(float score, float term) {
  float sum = score + term;
  uint zero = uint(batches) >> 31;  // unknown to the driver, which would otherwise drop both conversions
  if (SPELLED_OUT && MASK_SIZE == 2) sum = unpack(uvec4(pack_pair(sum, 0.0, MASK_TYPE) | zero), 0, MASK_TYPE);
  return FILL != 0u && floatBitsToUint(term) == FILL ? term : sum;
}

// Scales the dot product of a query and a key, and applies the mask.
float score_of(float product, uint mask_bits) {
  float factor = ADDITIVE ? scale : scale * LOG2_E;
  float score = rounded_product(product, factor);  // subtracting the peak must give exactly 0
  if (ADDITIVE) return masked(score, unpack(uvec4(mask_bits), 0, MASK_TYPE));
  return MASK_TYPE != 0 && mask_bits == 0u ? score - INFINITY : score;
}

bool is_hidden(int row, int column) { return column >= end_key || (CAUSAL && column > row); }

// Returns 1 / total, or for a row whose keys are all hidden, 0 or the NaN of a softmax.
float normalizer(float total) { return total == 0.0 ? uintBitsToFloat(SPELLED_OUT ? ~0u >> 1 : 0u) : 1.0 / total; }

void store_result(int row, int column, vec4 values, vec4 more) {
  uvec4 bits = pack(values, more, TYPE);
  UNROLLED(piece, CHUNK / VECTOR) {
    int at = column + piece * VECTOR;
    Address address = advance(target_at(SIZE), row * TARGET_PITCH + at * TARGET_STEP, SIZE);
    if (row < queries && at < WIDTH) store(address, VECTOR * SIZE, item_of(bits, piece, VECTOR * SIZE));
  }
}

// The index in the partial results of split keys, which the three functions after this one write.
int part_index(int row, int column) { return ((part * batches + batch) * queries + row) * PART + column; }

void store_part(int row, int column, vec4 values) {
  if (row < queries) store(advance(Address(target), part_index(row, column), 4), 16, floatBitsToUint(values));
}

void store_sums(int row, int column, vec4 sums) {
  if (column < WIDTH) store_part(row, column, sums);
}

void store_peak(int row, float peak, float total) {
  if (first_column == 0) store_part(row, PART - 4, vec4(peak, total, 0, 0));
}
