// The pointwise interpreter. Its bytecode is in specialization constants, so the driver folds it to straight-line code.
// Elements are numbered in the result's memory order, dimension 0 fastest, and an invocation computes VECTOR adjacent
// ones. With RAGGED these may continue into the next row, but no further. An input may be the result itself, so
// `restrict` is defined away.
// The including file defines EACH_STEP, which writes the steps out, since a driver may not unroll so large a loop.
#define restrict
#include "include/common.glsl"
#include "pointwise/operations.glsl"

const int MAX_RANK = 6, WORDS = 15, INPUTS = 6;

layout(constant_id = 1) const int RANK = 1;
layout(constant_id = 2) const int VECTOR = 1;
layout(constant_id = 3) const bool RAGGED = false;
layout(constant_id = 4) const int LENGTH = 1;  // steps in the bytecode
layout(constant_id = 5) const int TAIL_OF = 0;  // if not 0, compute only the tail left by a launch with this VECTOR
layout(constant_id = 6) const int RESULT = 0;

// RESULT and each INPUT pack three fields: the type; the elements per access, or 0 if the operand is constant along a
// row; and the index in `words` of its strides, or WORDS if it is dense. An absent input is 0.
#define TYPE_OF(operand) ((operand) & 0xFFF)
#define WIDTH_OF(operand) ((operand) >> 12 & 0xFF)
#define STRIDES_OF(operand) ((operand) >> 20)
#define EACH_INPUT(DO) DO(0) DO(1) DO(2) DO(3) DO(4) DO(5)
#define DECLARE_INPUT(k) layout(constant_id = 10 + k) const int INPUT##k = 0;
EACH_INPUT(DECLARE_INPUT)

// Each STEP packs four 6-bit fields, which are three registers and the result's type, and above them the operation.
// Registers are numbered through the words, then the inputs, then the steps.
#define FIELD(step, i) ((step) >> 6 * (i) & 63)
#define DECLARE_STEP(k) layout(constant_id = 20 + k) const int STEP##k = 0;
EACH_STEP(DECLARE_STEP)

layout(push_constant) uniform Arguments {
  Source source0, source1, source2, source3, source4, source5;
  Target target, fault;
  uint count;  // elements in the result
  uint words[WORDS];  // a Divisor for each dimension but the last, then strides and scalars
};

#define WORD(i) words[min(i, WORDS - 1)]

uint first;
ivec2 positions[MAX_RANK];  // of the invocation's first element and its last
uvec2 inputs[INPUTS][VECTOR], registers[64];

// Returns an operand's offsets for this invocation's first and last elements.
ivec2 offsets_of(const int operand) {
  if (STRIDES_OF(operand) == WORDS) return ivec2(first, first + VECTOR - 1);
  ivec2 offsets = ivec2(0);
  UNROLLED(dim, RANK) offsets += positions[dim] * int(WORD(STRIDES_OF(operand) + dim));
  return offsets;
}

// Loads this invocation's elements of input `k`, widened to fp32 or int64.
void fetch(const int k, const int operand, const Address source) {
  const int type = TYPE_OF(operand), size = SIZE_OF(type), width = max(WIDTH_OF(operand), 1);
  const bool dense = STRIDES_OF(operand) == WORDS, single = WIDTH_OF(operand) == 0;
  int step = dense || width > 1 ? 1 : int(WORD(STRIDES_OF(operand)));
  ivec2 ends = offsets_of(operand);
  uvec4 bits, next = single && RAGGED ? load(advance(source, ends.y, size), size) : uvec4(0);
  UNROLLED(lane, VECTOR) {
    bool wrapped = RAGGED && !dense && lane > 0 && positions[0].x + lane >= int(words[0]);
    int offset = wrapped ? ends.y - (VECTOR - 1 - lane) * step : ends.x + lane * step;
    if (single ? lane == 0 : lane % width == 0) bits = load(advance(source, offset, size), width * size);
    uvec4 own = single && wrapped ? next : bits;
    if (IS_FLOATING(type)) inputs[k][lane] = uvec2(floatBitsToUint(unpack(own, lane % width, type)), 0);
    else inputs[k][lane] = widen_integer(item_of(own, lane % width, size), type);
  }
}

#define READ(i) ((i) < WORDS ? uvec2(WORD(i), WORD((i) + 1)) : registers[i])

// Runs one step, and rounds or wraps its result as storing and reloading it would. The last step leaves a float
// unrounded, since the store rounds it.
uvec2 run(const int step, const bool last) {
  const int type = FIELD(step, 3) / 8 << 8 | FIELD(step, 3) % 8 + 1;
  const int a = FIELD(step, 0), b = FIELD(step, 1), c = FIELD(step, 2);
  uvec2 value = operate(step >> 24, SIZE_OF(type) == 2, READ(a), READ(b), READ(c), Address(fault));
  if (!IS_FLOATING(type)) value = widen_integer(narrow_integer(value, type), type);
  else if (type != FLOAT32 && !last) {
    uint zero = count >> 31;  // always 0, but the driver cannot tell, so it keeps both conversions
    value.x = floatBitsToUint(unpack(uvec4(pack_pair(uintBitsToFloat(value.x), 0.0, type) ^ zero), 0, type));
  }
  return value;
}

void main() {
  first = item_index() * VECTOR + (TAIL_OF == 0 ? 0u : count & -TAIL_OF);
  if (first + VECTOR > count) return;
  uvec2 rest = uvec2(first, first + VECTOR - 1);
  UNROLLED(dim, RANK - 1) {
    Divisor size = Divisor(words[2 * dim], words[2 * dim + 1]);
    positions[dim] = ivec2(split(rest.x, size), split(rest.y, size));
  }
  positions[RANK - 1] = ivec2(rest);
#define FETCH(k) if (INPUT##k != 0) fetch(k, INPUT##k, Address(source##k));
  EACH_INPUT(FETCH)

  const int type = TYPE_OF(RESULT), size = SIZE_OF(type);
  uvec4 bits = uvec4(0);
  uvec2 value = uvec2(0);
  UNROLLED(lane, VECTOR) {
    float before = uintBitsToFloat(value.x);
#define TAKE(k) if (INPUT##k != 0) registers[WORDS + k] = inputs[k][lane];
#define RUN(k) if (k < LENGTH) value = registers[WORDS + INPUTS + k] = run(STEP##k, k == LENGTH - 1);
    EACH_INPUT(TAKE)
    EACH_STEP(RUN)
    float x = uintBitsToFloat(value.x);
    if (!IS_FLOATING(type)) set_item(bits, lane, size, narrow_integer(value, type));
    else if (type == FLOAT32) bits[lane & 3] = value.x;
    else if (lane % 2 == 1 || VECTOR == 1) bits[lane / 2 & 3] = pack_pair(VECTOR == 1 ? x : before, x, type);
  }
  store(advance(Address(target), offsets_of(RESULT).x, size), VECTOR * size, bits);
}
