#include "product.h"

#include <Eigen/Core>

namespace cpu_backend {

void PRODUCT_NAME(const Product& product) {
  using Matrix = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
  const Eigen::Map<const Matrix> a(product.a, product.m, product.k);
  const Eigen::Map<const Matrix> b(product.b, product.n, product.k);
  // Eigen's order of sums may follow the result's alignment, so it goes to aligned storage first.
  const Matrix result = a * b.transpose();
  Eigen::Map<Matrix>(product.out, product.m, product.n) = result;
}

}  // namespace cpu_backend
