// Up to three unquantized matrices times a handful of tokens. Grid (tiles of all the matrices, token blocks).
#include "gemm/floats/product.cuh"
#include "settings.cuh"

using Product = floats::Product<settings::Floats>;
using H = Product::H;

struct Part {
  floats::Matrix matrix;
  u16* output;
  int first_tile;
};

struct Params {
  Part first, second, third;
  floats::Input x;
  Residual residual;
};

extern "C" __global__ void __maxnreg__(settings::kRegisters) few_floats(const __grid_constant__ Params p) {
  __shared__ Product::Shared shared;
  const int block = blockIdx.x;
  const Part& part = block >= p.third.first_tile ? p.third : block >= p.second.first_tile ? p.second : p.first;
  const int tile = block - part.first_tile, row = floats::kRows * tile + threadIdx.x % floats::kRows;
  const int own_token = threadIdx.x / floats::kRows;
  Product product(p.x, shared, blockIdx.y);
  const auto place = [&](int token) { return i64(product.first_token + token) * part.matrix.rows + row; };

  product.begin(part.matrix, tile, true);
  const bool adds = p.residual.data && row < part.matrix.rows;
  const u16 own_residual = adds && own_token < product.count ? __ldcg(p.residual.data + place(own_token)) : 0;
  product.multiply();
  product.each_value([&](int token, float value) {
    if (adds)
      value = p.residual.add<H>(value, token == own_token ? own_residual : __ldcg(p.residual.data + place(token)), 0);
    if (row < part.matrix.rows) part.output[place(token)] = H::to_pair(value, 0.0f);
  });
}
