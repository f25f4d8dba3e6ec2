// The small dense matrices in which the delta rule's bounds are written.
#pragma once

#include <cmath>
#include <cstddef>
#include <span>
#include <vector>

namespace attnfuzz::oracle::linear {

class Matrix {
 public:
  Matrix() = default;
  Matrix(int rows, int columns) : rows_(rows), columns_(columns), values_(offset(rows)) {}

  /// Element (i, j) is element(i, j).
  template <class Element>
  static Matrix of(int rows, int columns, Element element) {
    Matrix made(rows, columns);
    for (int i = 0; i < rows; ++i) {
      double* row = made[i];
      for (int j = 0; j < columns; ++j) row[j] = element(i, j);
    }
    return made;
  }

  int rows() const { return rows_; }
  int columns() const { return columns_; }
  double* operator[](int row) { return values_.data() + offset(row); }
  const double* operator[](int row) const { return values_.data() + offset(row); }
  std::span<double> all() { return values_; }
  std::span<const double> all() const { return values_; }

  Matrix transposed() const {
    return of(columns_, rows_, [&](int i, int j) { return (*this)[j][i]; });
  }
  Matrix slice(int first, int count) const {
    return of(count, columns_, [&](int i, int j) { return (*this)[first + i][j]; });
  }
  void set_rows(int first, const Matrix& part);

 private:
  std::size_t offset(int row) const { return static_cast<std::size_t>(row) * columns_; }

  int rows_ = 0;
  int columns_ = 0;
  std::vector<double> values_;
};

/// Applies `function` to the elements in each place of matrices that have one shape.
template <class Function, class... More>
Matrix each(Function function, const Matrix& first, const More&... more) {
  return Matrix::of(first.rows(), first.columns(),
                    [&](int i, int j) { return function(first[i][j], more[i][j]...); });
}

Matrix operator*(const Matrix& a, const Matrix& b);
Matrix operator*(double factor, Matrix a);
Matrix operator+(Matrix a, const Matrix& b);
Matrix operator-(Matrix a, const Matrix& b);
Matrix abs(Matrix a);
Matrix squared(Matrix a);
/// Each of these returns one column, with an element for each row of `a`.
Matrix row_sums(const Matrix& a);
inline Matrix row_squares(const Matrix& a) { return row_sums(squared(a)); }
/// Returns one row, with the 2-norm of each column.
Matrix column_norms(const Matrix& a);
/// Multiplies each row by its element of a column.
Matrix scaled_rows(const Matrix& column, const Matrix& a);

/// Returns (I - lower)^-1 * right, for a strictly lower triangular matrix.
Matrix solve(const Matrix& lower, Matrix right);
/// Returns a^-1 * right, for a positive definite matrix.
Matrix solve_definite(Matrix a, Matrix right);
Matrix identity(int size);

}  // namespace attnfuzz::oracle::linear
