// Reports an out-of-range index. runtime/faults.py later raises the error in the thread that made the call.
// `fault` is a Target for which the plan passes FAULT. If several invocations report, any one report survives.
void report_index(Address fault, uvec2 index, int size) { store(fault, 16, uvec4(index, size, 1)); }
