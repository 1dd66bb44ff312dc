// decode.cuh over a ring for each request.
#include "attention/decode.cuh"

struct RingKeys : Share {
  using Params = DecodeParams<Ring>;
  static constexpr bool is_padding = false;

  const Params& p;
  i64 first_row;
  int request;
  int begin_slot;
  bool are_lost;  // the new keys would land on some that are still needed

  TM_DEVICE RingKeys(const Params& p, int request, int key_head)
      : p(p), first_row(p.cache.row_of(request, p.fresh.keys.heads, key_head, 0)), request(request) {}

  TM_DEVICE void find() {
    position = p.fresh.first_position(request);
    const int oldest = max(0, position - p.window + 1);
    are_lost = position + p.fresh.tokens - oldest > p.cache.capacity;
    cut(are_lost ? position : oldest);
    begin_slot = begin % p.cache.capacity;
  }

  TM_DEVICE int angles_row(int token) const { return position + token; }

  TM_DEVICE void copy(int stage, KeyTile<kWidth>& tile) const {
    const int first = tile_start(stage) - begin, left = end - begin - first;
    if (left > 0) {
#pragma unroll
      for (int pass = 0; pass < kTile * OneHead::kChunks / 32; ++pass) {
        const int index = 32 * pass + lane_id(), row = index / OneHead::kChunks, chunk = index % OneHead::kChunks;
        const int unwrapped = begin_slot + first + min(row, left - 1);
        const int slot = unwrapped - (unwrapped >= p.cache.capacity) * p.cache.capacity;
        const i64 place = (first_row + slot) * kWidth + 8 * chunk;
        copy_16_or_zero(&tile.keys.at(row, chunk), p.cache.keys + place, row >= left);
        copy_16_or_zero(&tile.values.at(row, chunk), p.cache.values + place, row >= left);
      }
    }
    commit_copies();
  }

  TM_DEVICE static void landed(KeyTile<kWidth>&) {}

  // Twice the chunk's index, and one more for a value; or -1.
  TM_DEVICE i64 place_of(bool writes, bool is_value, int token) const {
    const i64 chunk = (first_row + (position + token) % p.cache.capacity) * OneHead::kChunks + OneHead::chunk();
    return writes && !are_lost ? 2 * chunk + is_value : -1;
  }

  TM_DEVICE uint4 store(i64 place, uint4 words) const {
    if (place >= 0) reinterpret_cast<uint4*>(place % 2 ? p.cache.values : p.cache.keys)[place / 2] = words;
    return words;
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, 1) decode_attention(const __grid_constant__ RingKeys::Params p) {
  decode<RingKeys>(p);
}
