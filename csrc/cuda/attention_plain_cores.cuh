// Attention's two products for any card, dtype and alignment.
#pragma once

#include "cuda/attention_fragment.cuh"

namespace msf::cuda {

// Tiles hold floats, and fit the 64 kB of sm_75.
template <int kSize, Pass kPass>
struct PlainCores {
  using Element = float;
  static constexpr int kHeadSize = kSize, kWarpRows = 16, kThreads = kSize > 64 ? 64 : 128;
  static constexpr int kStep = kPass != Pass::kForward && kSize > 64 ? 16 : 32, kStages = 1;

  static MSF_DEVICE int warp_row() { return threadIdx.x / kWarp * kWarpRows; }

  class Reader {
   public:
    MSF_DEVICE explicit Reader(const Rows& rows) : rows_(rows) {}

    template <class Target>
    MSF_DEVICE void fetch(Target& tile, Span from) const {
#pragma unroll 4
      for (int i = threadIdx.x; i < Target::kHeight * kSize; i += kThreads) {
        const int row = i / kSize, col = i % kSize;
        const bool is_present = row < rows_.count && col < rows_.width;
        tile.at[tile.slot(row)][col] = is_present ? load<1>(from, rows_.offset(row, col))[0] : 0;
      }
    }

    MSF_DEVICE void advance(int rows) { rows_.first += rows * rows_.stride, rows_.count -= rows; }

   private:
    Rows rows_;
  };
  static MSF_DEVICE void fetch(float& to, const float* from, int i, int count) {
    to = i < count ? from[i] : 0;
  }
  static MSF_DEVICE void wait() {}

  template <int kHeight>
  static MSF_DEVICE const auto& hold(const Tile<float, kHeight, kSize>& a) {
    return a;
  }

  template <int kHeight, int kCols>
  static MSF_DEVICE Fragment<16, kCols> times_transposed(const Tile<float, kHeight, kSize>& a,
                                                         const Tile<float, kCols, kSize>& b) {
    Fragment<16, kCols> product;
#pragma unroll 2
    for (int k = 0; k < kSize; k += 4) {
      product.for_each([&](float& sum, int r, int c) {
        const Floats<4> left = pack_at<4>(&a.at[warp_row() + product.row(r)][k]);
        const Floats<4> right = pack_at<4>(&b.at[product.col(c)][k]);
        unrolled<4>([&](int i) { sum = fmaf(left[i], right[i], sum); });
      });
    }
    return product;
  }

  template <int kCols>
  static MSF_DEVICE void add_product(Fragment<16, kSize>& sums, const Fragment<16, kCols>& a,
                                     const Tile<float, kCols, kSize>& b) {
    unrolled<kCols / 4>([&](int i) {
#pragma unroll 1
      for (int holder = 0; holder < 4; ++holder) {  // Of this column, among the row's four lanes.
        const int source = lane() / 4 * 4 + holder;
        const float left[] = {__shfl_sync(kAllLanes, a.at(0, i), source),
                              __shfl_sync(kAllLanes, a.at(1, i), source)};
        const float* right = b.at[i / 2 * 8 + 2 * holder + i % 2];
        sums.for_each(
            [&](float& sum, int r, int c) { sum = fmaf(left[r], right[sums.col(c)], sum); });
      }
    });
  }

  static MSF_DEVICE float partial_dot(Span a, Span b, const Rows& rows, int row) {
    float sum = 0;
    with_float_type(a.dtype, [&](auto element) {
      using T = decltype(element);
      const T *x = a.as<T>() + rows.offset(row, 0), *y = b.as<T>() + rows.offset(row, 0);
#pragma unroll 4
      for (int col = lane() % 4; col < rows.width; col += 4) {
        sum = fmaf(widen(x[col]), widen(y[col]), sum);
      }
    });
    return sum;
  }

  static MSF_DEVICE void store_pair(Span to, const Rows& rows, int row, int col,
                                    const Floats<2> pair) {
    store(to, rows.offset(row, col), Floats<1>{{pair[0]}});
    if (col + 1 < rows.width) store(to, rows.offset(row, col + 1), Floats<1>{{pair[1]}});
  }
};

}  // namespace msf::cuda
