#include "cpu/global_norm.h"

#include <cmath>

#include "core/entry_point.h"
#include "core/global_norm.h"
#include "cpu/multi_tensor.h"

double msf::cpu::global_norm(const Entries<1>& x) {
  const auto of_tensors = Chunks(x).sum_squares<Unchanged>();
  double norm;
  serially([&] {
    double total = 0;
    for (const auto& [squares] : of_tensors) total += squares;
    norm = std::sqrt(total);
  });
  return norm;
}

void msf::backend::run(const GlobalNorm& p, void*) {
  const double norm = cpu::global_norm(p.x);
  cpu::serially([&] { *p.norm = static_cast<float>(norm); });
}

MSF_ENTRY_POINT(GlobalNorm)
