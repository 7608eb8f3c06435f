// Keeps an update away from read-only memory, such as a mapped file, where it would be a segfault.
#pragma once

#include "core/multi_tensor.h"

namespace msf::cpu {

bool are_writable(const std::vector<void*>& addresses);

// Of the entries' operands that `Rule` writes.
template <class Rule, int N>
void require_writable(std::initializer_list<const Entries<N>*> lists) {
  std::vector<void*> addresses;
  for (const Entries<N>* entries : lists) {
    for (const Entry<N>& entry : *entries) {
      for (int operand = 0; operand < N && entry.numel > 0; ++operand) {
        if (Rule::allows(kWritten, operand)) addresses.push_back(entry.spans[operand].data);
      }
    }
  }
  require(are_writable(addresses), "a tensor that is updated in place",
          "is in read-only memory. Give it its own: p.set_data(p.copy())");
}

}  // namespace msf::cpu
