// Normalizes and rotates a prompt's queries and keys, and writes its keys and values to the cache.
// Grid (requests * tokens). A block takes all the heads of a token.
#include "attention/cache.cuh"
#include "attention/heads.cuh"
#include "settings.cuh"

using OneHead = Head<settings::Heads>;

struct Params {
  NewTokens fresh;
  Ring cache;
  const i64* lengths;     // or null: a request's tokens before its padding
  const i64* cache_rows;  // or null: a request's place in the cache
  uint4* queries;
  uint4* keys;
};

extern "C" __global__ void __launch_bounds__(256) prepare_attention(const __grid_constant__ Params p) {
  const NewTokens& in = p.fresh;
  const int request = blockIdx.x / in.tokens, token = blockIdx.x % in.tokens;
  follow_previous_kernel();
  const int position = in.first_position(request) + token, slot = position % p.cache.capacity;
  const i64 row = p.cache_rows ? __ldca(p.cache_rows + request) : request;
  const i64 length = p.lengths ? min(__ldca(p.lengths + request), i64(in.tokens)) : in.tokens;
  const bool is_kept = token < length && length - token <= p.cache.capacity && u64(row) < p.cache.requests;

  const int first_key = in.queries.heads, first_value = first_key + in.keys.heads, heads = first_value + in.keys.heads;
  for (int first = 0; first < heads; first += blockDim.x / OneHead::kLanes) {
    const int item = first + threadIdx.x / OneHead::kLanes;
    const bool is_query = item < first_key, is_value = item >= first_value;
    const Projected& from = is_query ? in.queries : is_value ? in.values : in.keys;
    const int index = item - (is_query ? 0 : is_value ? first_value : first_key);
    OneHead head;
    if (item < heads) head.load(in, head.source_of(in, from, !is_value, request, token, index, position));
    const uint4 words = head.finish(in.eps);
    if (item >= heads || !OneHead::has_chunk()) continue;
    if (!is_value) {
      (is_query ? p.queries : p.keys)[(i64(blockIdx.x) * from.heads + index) * OneHead::kChunks + OneHead::chunk()] =
          words;
    }
    if (!is_query && is_kept) {
      const i64 place = p.cache.row_of(row, in.keys.heads, index, slot) * OneHead::kChunks + OneHead::chunk();
      reinterpret_cast<uint4*>(is_value ? p.cache.values : p.cache.keys)[place] = words;
    }
  }
}
