// Reports an index out of range, which runtime/faults.py raises in the thread that made the call.
// `fault` is a Target to which the plan passes FAULT. Of several reports, any one stays.
void report_index(Address fault, uvec2 index, int size) { store(fault, 16, uvec4(index, size, 1)); }
