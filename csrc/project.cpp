// Bias-free linear layers. x is (rows, width), and weight i is (sizes[i], width).
#include "gemm.h"

EXPORT void project_forward(const float* x, const float* const* weights, float* const* outs, const Index* sizes,
                            Index count, Index rows, Index width) try {
  for (Index i = 0; i < count; ++i)
    matmul({{rows, {x, width}, outs[i]}}, Operand::forward(weights[i], sizes[i], width), false, Precision::kFloat32);
} catch (...) {
  out_of_memory = true;
}

EXPORT void project_backward(const float* const* douts, const float* x, const float* const* weights, float* dx,
                             float* const* dweights, const Index* sizes, Index count, Index rows, Index width) try {
  std::vector<Gemm> gradients;
  for (Index i = 0; i < count; ++i) {
    matmul({{rows, {douts[i], sizes[i]}, dx}}, Operand::backward(weights[i], sizes[i], width), i > 0,
           Precision::kFloat32);
    gradients.push_back(Gemm::weight_gradient(douts[i], sizes[i], dweights[i]));
  }
  matmul(gradients, {{x, width}, rows, width}, false, Precision::kFloat32);
} catch (...) {
  out_of_memory = true;
}
