// The first half of an unquantized MLP for a handful of tokens. Grid (tiles, token blocks).
//
// Rows r and r + 8 of a tile make one column of the result, as its gate and its up row; without a gate they are two
// neighbouring up rows. A weigher takes the last such pair of every tile, so no block waits for another's sum.
#include "gemm/epilogue.cuh"
#include "gemm/floats/product.cuh"
#include "settings.cuh"

using Product = floats::Product<settings::Floats>;
using E = Epilogue<settings::Epilogue>;
constexpr int kPairs = floats::kRows / 2;

struct Params {
  floats::Matrix gate, up;
  const u8* weigher;  // or null
  floats::Input x;
  Output output;
};

struct Tile {
  const Params& p;

  TM_DEVICE int pairs() const { return p.weigher ? kPairs - 1 : kPairs; }
  TM_DEVICE int column(int pair) const { return (blockIdx.x * pairs() + pair) * (E::kGated ? 1 : 2); }
  TM_DEVICE const floats::Matrix& matrix(int half) const { return E::kGated && half == 0 ? p.gate : p.up; }
  TM_DEVICE int row(int pair, int half) const { return min(column(pair) + (E::kGated ? 0 : half), p.up.rows - 1); }

  TM_DEVICE const u8* weights(int pair, int half) const {
    return pair < pairs() ? matrix(half).data + i64(row(pair, half)) * p.x.columns * 2 : p.weigher;
  }

  TM_DEVICE float bias(int pair, int half) const {
    return load_float(matrix(half).bias, row(pair, half), matrix(half).bias_type);
  }
};

extern "C" __global__ void __maxnreg__(settings::kRegisters) few_gate_up(const __grid_constant__ Params p) {
  __shared__ Product::Shared shared;
  const Tile tile = {p};
  Product product(p.x, shared, blockIdx.y);
  product.begin(tile.weights(lane_id() / 4, 0), tile.weights(lane_id() / 4, 1), true, [] {});
  product.multiply();

  const int pair = threadIdx.x % kPairs;
  if (pair >= tile.pairs() || tile.column(pair) >= p.up.rows) return;
  for (int token = threadIdx.x / kPairs; token < product.count; token += blockDim.x / kPairs) {
    const float a = product.value(token, pair, tile.bias(pair, 0));
    const float b = product.value(token, pair + kPairs, tile.bias(pair, 1));
    const float gain = p.weigher ? sigmoid(product.value(token, kPairs - 1, 0.0f)) : 1.0f;
    u16* target = p.output.data + i64(product.first_token + token) * p.output.width + tile.column(pair);
    if (E::kGated) *target = E::H::to_pair(gain * E::gated(p.output, a, b), 0.0f);
    else *reinterpret_cast<Pair*>(target) = E::H::to_pair(gain * E::ungated(a), gain * E::ungated(b));
  }
}
