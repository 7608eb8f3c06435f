// An op on five lists, as AdamW with an average would be, for each backend's harness.
#pragma once

#include "core/multi_tensor.h"
#include "tests/harness/five_rule.h"

namespace msf {

struct Five {
  Entries<5> entries;
  PerTensor rate;

  explicit Five(Arguments& args) {
    const int64_t length = args.list_length(/*lists=*/5, /*others=*/2);
    const List weights = args.next_list("weights", length), grads = args.next_list("grads", length);
    const List sums = args.next_list("sums", length), products = args.next_list("products", length);
    entries = float_entries(weights, grads, sums, products, args.next_list("copies", length));
    rate = per_tensor(args.next("rate"), length);
    args.next("workspace");
  }

  static Shape output_shapes(InputShapes) { return workspace_shape(0); }
};

namespace backend {
void run(const Five& problem, void* stream);
}

}  // namespace msf
