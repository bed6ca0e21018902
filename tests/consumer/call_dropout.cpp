// Prints the sum of a dropout of ones, with the seed 0.

#include <ATen/Context.h>
#include <ATen/ops/ones.h>
#include <leanops/dropout.h>

#include <iostream>

int main() {
  at::manual_seed(0);
  std::cout << leanops::dropout(at::ones({1000}), 0.75).sum().item<float>() << '\n';
}
