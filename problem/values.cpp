#include "problem/values.hpp"

#include "problem/patterns.hpp"

namespace attnfuzz {

void fill_q(const Values& values, RowId row, std::span<float> columns) { patterns::q(values, row, columns); }
void fill_k(const Values& values, RowId row, std::span<float> columns) { patterns::k(values, row, columns); }
void fill_v(const Values& values, RowId row, std::span<float> columns) { patterns::v(values, row, columns); }

}  // namespace attnfuzz
