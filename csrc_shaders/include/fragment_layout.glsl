// Which elements of a fragment each lane of a subgroup holds, where that is known: see execution/fragments.py.
// ROW_LANES consecutive lanes share a row, and take turns at RUN adjacent columns each. The next lanes have the next
// row. So a lane has LANE_ROWS x LANE_COLUMNS elements, which it holds in row-major order.
// A right operand is laid out as its transpose would be. Fragments must be square.
layout(constant_id = 31) const int ROW_LANES = 1;
layout(constant_id = 32) const int RUN = 1;

const int LENGTH = FRAGMENT_M * FRAGMENT_N / SUBGROUP, LANE_COLUMNS = FRAGMENT_N / ROW_LANES;
const int LANE_ROWS = (LENGTH + LANE_COLUMNS - 1) / LANE_COLUMNS;

// These return the row or the column of the fragment that is this lane's number `own`.
int lane_row(int own) { return own * (SUBGROUP / ROW_LANES) + int(gl_SubgroupInvocationID / ROW_LANES); }

int lane_column(int own) {
  return (own / RUN * ROW_LANES + int(gl_SubgroupInvocationID % ROW_LANES)) * RUN + own % RUN;
}
