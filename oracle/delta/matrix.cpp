#include "oracle/delta/matrix.hpp"

#include <algorithm>
#include <cstring>

#include "support/simd.hpp"

namespace attnfuzz::oracle::linear {
namespace {

using Lanes = double __attribute__((vector_size(32)));
constexpr int kLanes = 4;

/// Computes kRows rows of a product, over kVectors times kLanes columns.
template <int kRows, int kVectors>
void multiply_tile(const Matrix& a, const Matrix& b, int row, int column, Matrix& product) {
  Lanes sums[kRows][kVectors] = {};
  for (int k = 0; k < a.columns(); ++k) {
    for (int n = 0; n < kVectors; ++n) {
      Lanes right;
      std::memcpy(&right, &b[k][column + n * kLanes], sizeof right);
      for (int i = 0; i < kRows; ++i) sums[i][n] += a[row + i][k] * right;
    }
  }
  for (int i = 0; i < kRows; ++i) {
    for (int n = 0; n < kVectors; ++n)
      std::memcpy(&product[row + i][column + n * kLanes], &sums[i][n], sizeof(Lanes));
  }
}

template <int kRows>
void multiply_rows(const Matrix& a, const Matrix& b, int row, Matrix& product) {
  int column = 0;
  for (; column + 2 * kLanes <= b.columns(); column += 2 * kLanes)
    multiply_tile<kRows, 2>(a, b, row, column, product);
  for (; column < b.columns(); ++column) {
    double sums[kRows] = {};
    for (int k = 0; k < a.columns(); ++k) {
      for (int i = 0; i < kRows; ++i) sums[i] += a[row + i][k] * b[k][column];
    }
    for (int i = 0; i < kRows; ++i) product[row + i][column] = sums[i];
  }
}

}  // namespace

void Matrix::set_rows(int first, const Matrix& part) { std::ranges::copy(part.all(), (*this)[first]); }

Matrix operator*(const Matrix& a, const Matrix& b) {
  Matrix product(a.rows(), b.columns());
  vectorised([&] {
    int row = 0;
    for (; row + 4 <= a.rows(); row += 4) multiply_rows<4>(a, b, row, product);
    for (; row < a.rows(); ++row) multiply_rows<1>(a, b, row, product);
  });
  return product;
}

Matrix operator*(double factor, Matrix a) {
  for (double& value : a.all()) value *= factor;
  return a;
}

Matrix operator+(Matrix a, const Matrix& b) {
  std::ranges::transform(a.all(), b.all(), a.all().begin(), std::plus<>());
  return a;
}

Matrix operator-(Matrix a, const Matrix& b) {
  std::ranges::transform(a.all(), b.all(), a.all().begin(), std::minus<>());
  return a;
}

Matrix abs(Matrix a) {
  for (double& value : a.all()) value = std::abs(value);
  return a;
}

Matrix squared(Matrix a) {
  for (double& value : a.all()) value *= value;
  return a;
}

Matrix row_sums(const Matrix& a) {
  return Matrix::of(a.rows(), 1, [&](int i, int) {
    double sum = 0;
    for (int j = 0; j < a.columns(); ++j) sum += a[i][j];
    return sum;
  });
}

Matrix column_norms(const Matrix& a) {
  Matrix norms(1, a.columns());
  for (int i = 0; i < a.rows(); ++i) {
    for (int j = 0; j < a.columns(); ++j) norms[0][j] += a[i][j] * a[i][j];
  }
  for (double& norm : norms.all()) norm = std::sqrt(norm);
  return norms;
}

Matrix scaled_rows(const Matrix& column, const Matrix& a) {
  return Matrix::of(a.rows(), a.columns(), [&](int i, int j) { return column[i][0] * a[i][j]; });
}

Matrix solve(const Matrix& lower, Matrix right) {
  vectorised([&] {
    for (int i = 1; i < lower.rows(); ++i) {
      double* row = right[i];
      for (int j = 0; j < i; ++j) {
        const double factor = lower[i][j];
        const double* earlier = right[j];
        if (factor == 0) continue;
        for (int c = 0; c < right.columns(); ++c) row[c] += factor * earlier[c];
      }
    }
  });
  return right;
}

Matrix solve_definite(Matrix a, Matrix right) {
  // Such a matrix needs no pivoting.
  for (int pivot = 0; pivot < a.rows(); ++pivot) {
    for (int i = 0; i < a.rows(); ++i) {
      if (i == pivot) continue;
      const double factor = a[i][pivot] / a[pivot][pivot];
      for (int j = pivot; j < a.columns(); ++j) a[i][j] -= factor * a[pivot][j];
      for (int j = 0; j < right.columns(); ++j) right[i][j] -= factor * right[pivot][j];
    }
  }
  return Matrix::of(right.rows(), right.columns(), [&](int i, int j) { return right[i][j] / a[i][i]; });
}

Matrix identity(int size) {
  return Matrix::of(size, size, [](int i, int j) { return i == j ? 1.0 : 0.0; });
}

}  // namespace attnfuzz::oracle::linear
