// What core/activation_rule.h needs of a GPU.
#pragma once

#include "core/activation_rule.h"
#include "cuda/launch.cuh"

namespace msf::cuda {

struct ActivationMath {
  static MSF_DEVICE float abs(float x) { return fabsf(x); }
  static MSF_DEVICE float min(float x, float limit) { return x > limit ? limit : x; }
  static MSF_DEVICE float reciprocal(float x) { return reciprocal_approx(x); }
  static MSF_DEVICE float divide(float a, float b) { return a * reciprocal_approx(b); }
  static MSF_DEVICE float exp(float x) { return exp2_approx(x * 1.44269504f); }
};

}  // namespace msf::cuda
