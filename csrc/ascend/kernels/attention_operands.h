// A cube core's view of a tile of scores: the queries and the keys that meet there.
#pragma once

#include "ascend/kernels/attention_tile.h"
#include "ascend/kernels/cube_core.h"

namespace msf::ascend {

static_assert(kQueryTile <= kLongestSide && kLargestHead <= kLongestSide, "each is one operand");

// The cube side of every mixed kernel starts from this.
template <class T>
class ProductSide {
 protected:
  __aicore__ inline ProductSide(TPipe& pipe, const MsfAttention& args, int64_t cube)
      : args_(args), heads_(args), exchange_(args, cube), core_(pipe) {}

  __aicore__ inline Operand<T> queries(const MsfMatrices& m, const Place& at) {
    return core_.fetch(heads_.query_rows(m, at), at.height);
  }
  __aicore__ inline Operand<T> keys(const MsfMatrices& m, const Place& at) {
    return core_.fetch(heads_.key_rows(m, at), at.width);
  }

  const MsfAttention& args_;
  const Heads heads_;
  const Exchange exchange_;
  CubeCore<T> core_;
};

}  // namespace msf::ascend
