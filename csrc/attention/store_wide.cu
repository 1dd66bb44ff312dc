// As store_pages.cu, for heads of up to 512 columns. Grid (tokens, blocks of heads).
// A warp takes a head, and a lane two chunks of eight columns: those that turn with each other, if they turn.
#include "attention/cache.cuh"
#include "attention/heads.cuh"
#include "settings.cuh"

using H = Half<settings::Heads::kDtype>;
constexpr int kWidth = settings::Heads::kWidth, kChunks = kWidth / 8, kTurning = settings::Heads::kRotated / 16;
constexpr int kWarps = 4;
static_assert(kChunks <= 64 && !settings::Pages::kFp8 && settings::Heads::kHeadNorm != HeadNorm::token);

struct Params {
  NewTokens fresh;  // each token stands there as a request of one
  Pages pages;
  const i64* requests;
  uint4* queries;
  uint4* keys;
};

TM_DEVICE void rotate(uint4 (&words)[2], const float* cos, const float* sin) {
  Eight<H> low(words[0]), high(words[1]);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float cosine = __ldca(cos + i), sine = __ldca(sin + i), before = low.values[i];
    low.values[i] = fmaf(before, cosine, high.values[i] * -sine);
    high.values[i] = fmaf(high.values[i], cosine, before * sine);
  }
  words[0] = Eight<H>::pack(low.values);
  words[1] = Eight<H>::pack(high.values);
}

extern "C" __global__ void __launch_bounds__(32 * kWarps) store_wide(const __grid_constant__ Params p) {
  const NewTokens& in = p.fresh;
  const int token = blockIdx.x, item = blockIdx.y * kWarps + threadIdx.x / 32, lane = lane_id();
  const int first_key = in.queries.heads, first_value = first_key + in.keys.heads;
  const bool is_query = item < first_key, is_value = item >= first_value, has_chunks = 2 * lane < kChunks;
  const Projected& from = is_query ? in.queries : is_value ? in.values : in.keys;
  const int head = item - (is_query ? 0 : is_value ? first_value : first_key);
  const int chunks[2] = {lane < kTurning ? lane : 2 * lane, lane < kTurning ? lane + kTurning : 2 * lane + 1};
  follow_previous_kernel();
  if (head >= from.heads) return;
  const PagesOf<settings::Pages, H, kWidth> pages{p.pages, __ldca(p.requests + token), in.keys.heads};
  const int position = in.position_or_padding(token), page = pages.page_at(position);

  uint4 words[2] = {}, gains[2] = {};
#pragma unroll
  for (int i = 0; i < 2 && has_chunks; ++i) {
    words[i] =
        __ldcg(reinterpret_cast<const uint4*>(from.data + token * from.request_stride) + head * kChunks + chunks[i]);
    if (from.norm) gains[i] = __ldca(reinterpret_cast<const uint4*>(from.norm) + chunks[i]);
  }
  if (from.norm) {
    const float squares = warp_sum(Eight<H>(words[0]).sum_of_squares() + Eight<H>(words[1]).sum_of_squares());
#pragma unroll
    for (int i = 0; i < 2; ++i) words[i] = Eight<H>(words[i]).scaled(rsqrtf(squares / kWidth + in.eps), gains[i]);
  }
  if (!is_value && lane < kTurning) {
    const i64 place = token * in.table_request_stride + 8 * lane;
    rotate(words, in.cos + place, in.sin + place);
  }
  const i64 row = !is_query && pages.holds(page) ? pages.row_of(page, head, is_value, position) : -1;
#pragma unroll
  for (int i = 0; i < 2 && has_chunks; ++i) {
    pages.store<32>(row, chunks[i], words[i]);
    if (!is_value) (is_query ? p.queries : p.keys)[(i64(token) * from.heads + head) * kChunks + chunks[i]] = words[i];
  }
}
