// Attention forward for a few queries against many keys.
#pragma once

#include "core/attention.h"
#include "cpu/range.h"

namespace msf::cpu {

void decode(const Attention& p);

// Where products go. A row is one query of one head, and the rows of a head are neighbours.
struct Products {
  float* data;
  int64_t row, key;
};

// query . key * scale, for all queries of some heads that share a key head. A product's bits do not
// depend on the ranges.
void decoding_products(Products to, const Attention& p, int64_t b, Range heads, Range keys);

}  // namespace msf::cpu
