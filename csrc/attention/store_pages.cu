// Normalizes and rotates the queries and keys of any requests' tokens, and writes their keys and values to pages.
// Grid (tokens, any). The blocks of a token take its heads in turns.
#include "attention/cache.cuh"
#include "attention/heads.cuh"
#include "settings.cuh"

using OneHead = Head<settings::Heads>;

struct Params {
  NewTokens fresh;  // each token stands there as a request of one
  Pages pages;
  const i64* requests;
  uint4* queries;
  uint4* keys;
};

extern "C" __global__ void __launch_bounds__(256) store_pages(const __grid_constant__ Params p) {
  const NewTokens& in = p.fresh;
  const int token = blockIdx.x;
  follow_previous_kernel();
  const PagesOf<settings::Pages, OneHead::H, OneHead::kWidth> pages{p.pages, __ldca(p.requests + token), in.keys.heads};
  const int position = in.position_or_padding(token), page = pages.page_at(position);

  const int first_key = in.queries.heads, first_value = first_key + in.keys.heads, heads = first_value + in.keys.heads;
  const int at_once = blockDim.x / OneHead::kLanes;
  for (int first = blockIdx.y * at_once; first < heads; first += gridDim.y * at_once) {
    const int item = first + threadIdx.x / OneHead::kLanes;
    const bool is_query = item < first_key, is_value = item >= first_value;
    const Projected& from = is_query ? in.queries : is_value ? in.values : in.keys;
    const int index = item - (is_query ? 0 : is_value ? first_value : first_key);
    OneHead head;
    if (item < heads) head.load(in, head.source_of(in, from, !is_value, token, 0, index, 0));
    const uint4 words = head.finish(in.eps);
    const bool exists = item < heads && OneHead::has_chunk();
    const i64 row = exists && !is_query && pages.holds(page) ? pages.row_of(page, index, is_value, position) : -1;
    pages.store<OneHead::kLanes>(row, OneHead::chunk(), words);
    if (exists && !is_value)
      (is_query ? p.queries : p.keys)[(i64(token) * from.heads + index) * OneHead::kChunks + OneHead::chunk()] = words;
  }
}
