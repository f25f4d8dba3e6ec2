#include "problem/attention/values.hpp"

#include "problem/attention/patterns.hpp"

namespace attnfuzz {

void fill_q(const Values& values, RowId row, std::span<float> columns) { patterns::q(values, row, columns); }
void fill_k(const Values& values, RowId row, std::span<float> columns) { patterns::k(values, row, columns); }
void fill_v(const Values& values, RowId row, std::span<float> columns) { patterns::v(values, row, columns); }

void fill_absorbed_q(const Values& values, RowId row, std::size_t latent, std::span<float> columns) {
  if (scores_use_latent(values)) return fill_q(values, row, columns);
  std::fill_n(columns.begin(), latent, 0.0F);
  fill_q(values, row, columns.subspan(latent));
}

void fill_absorbed_k(const Values& values, RowId row, std::size_t latent, std::span<float> columns) {
  fill_v(values, row, columns.first(latent));
  fill_k(values, row, columns.subspan(latent));
}

}  // namespace attnfuzz
