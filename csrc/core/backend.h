// What a backend implements. Each native library links the bindings against exactly one backend.
#pragma once

#include "core/attention.h"
#include "core/clip.h"
#include "core/ema.h"
#include "core/gelu.h"
#include "core/lars.h"
#include "core/layer_norm.h"

namespace msf::backend {

// `stream` is the device's stream, and null on CPU. A failure is thrown.
void run(const EmaUpdate& problem, void* stream);
void run(const Lars& problem, void* stream);
void run(const ClipByGlobalNorm& problem, void* stream);
void run(const LayerNorm& problem, void* stream);
void run(const LayerNormGrad& problem, void* stream);
void run(const Gelu& problem, void* stream);
void run(const GeluGrad& problem, void* stream);
void run(const Attention& problem, void* stream);
void run(const AttentionGrad& problem, void* stream);
void run(const AttentionBiasGrad& problem, void* stream);

// Workspace sizes, in floats.
int64_t norms_workspace(const std::vector<int64_t>& numels);
int64_t column_sums_workspace(int64_t rows, int64_t cols);  // For each sum that is taken.
int64_t attention_grad_workspace(int64_t query_rows);

}  // namespace msf::backend
