// Normalizes each token's latent, rotates its key and its queries, and writes the latent and the key to its page.
// Grid (tokens). The first warp takes the latent. A thread takes two columns that turn with each other.
#include "attention/cache.cuh"
#include "settings.cuh"

using H = Half<settings::kDtype>;
constexpr int kThreads = 256;

struct Params {
  const u16* q;   // [tokens, heads, rotated]
  const u16* kv;  // [tokens, rank + rotated]
  i64 q_token_stride, q_head_stride, kv_stride;
  const uint4* norm;
  const float* cos;  // [tokens, rotated / 2], or null
  const float* sin;
  Pages pages;
  const i64* requests;
  const i64* positions;
  u16* queries;
  int heads, rank, rotated, page_tokens;
  int interleaved;
  float eps;
};

// Null if the token has no page.
TM_DEVICE u16* row_of(const Params& p, i64 token) {
  const i64 request = __ldca(p.requests + token), position = __ldca(p.positions + token);
  if (u64(request) >= p.pages.requests || u64(position) >= i64(p.pages.columns) * p.page_tokens) return nullptr;
  const int page = __ldcg(p.pages.table + request * p.pages.table_stride + int(position) / p.page_tokens);
  const i64 row = i64(page) * p.page_tokens + int(position) % p.page_tokens;
  return u32(page) < p.pages.pages ? reinterpret_cast<u16*>(p.pages.data) + row * (p.rank + p.rotated) : nullptr;
}

TM_DEVICE void normalize(const Params& p, const uint4* latent, uint4* target) {
  float squares = 0.0f;
  for (int chunk = lane_id(); chunk < p.rank / 8; chunk += 32)
    squares += Eight<H>(__ldca(latent + chunk)).sum_of_squares();
  const float factor = rsqrtf(warp_sum(squares) / p.rank + p.eps);
  for (int chunk = lane_id(); chunk < p.rank / 8 && target; chunk += 32)
    target[chunk] = Eight<H>(__ldca(latent + chunk)).scaled(factor, __ldca(p.norm + chunk));
}

extern "C" __global__ void __launch_bounds__(kThreads) store_latents(const __grid_constant__ Params p) {
  const i64 token = blockIdx.x;
  const int angles = p.rotated / 2;
  const u16* kv = p.kv + token * p.kv_stride;
  follow_previous_kernel();
  u16* row = row_of(p, token);
  if (threadIdx.x < 32) return normalize(p, reinterpret_cast<const uint4*>(kv), reinterpret_cast<uint4*>(row));

  for (int index = threadIdx.x - 32; index < (p.heads + 1) * angles; index += kThreads - 32) {
    const int head = index / angles, angle = index % angles;
    const int low = p.interleaved ? 2 * angle : angle, high = p.interleaved ? low + 1 : low + angles;
    const bool is_key = head == p.heads;
    if (is_key && !row) break;
    const u16* source = is_key ? kv + p.rank : p.q + token * p.q_token_stride + head * p.q_head_stride;
    u16* target = is_key ? row + p.rank : p.queries + (token * p.heads + head) * p.rotated;
    const float a = H::to_float(__ldca(source + low), 0), b = H::to_float(__ldca(source + high), 0);
    const float cosine = p.cos ? __ldca(p.cos + token * angles + angle) : 1.0f;
    const float sine = p.cos ? __ldca(p.sin + token * angles + angle) : 0.0f;
    const Pair turned = H::to_pair(fmaf(a, cosine, b * -sine), fmaf(b, cosine, a * sine));
    target[low] = turned;
    target[high] = turned >> 16;
  }
}
