// decode.cuh over pages. Tiles start at multiples of 16 positions, so that each lies in one page.
#include "attention/decode.cuh"

struct PagedKeys : Share {
  using Params = DecodeParams<Pages>;
  using Cache = PagesOf<settings::Pages, H, kWidth>;

  const Params& p;
  Cache cache;
  int key_head;
  int oldest;
  int stage_page;  // lane i has that of this warp's tile in stage i, of 32 stages
  int new_page;    // lane i has that of new token i
  bool is_padding, are_lost;

  TM_DEVICE PagedKeys(const Params& p, int request, int key_head)
      : p(p), cache{p.cache, request, p.fresh.keys.heads}, key_head(key_head) {}

  TM_DEVICE void find() {
    const int given = p.fresh.position_or_padding(cache.request);
    is_padding = given < 0, position = max(0, given);
    oldest = max(0, position - p.window + 1);
    const bool is_listed = (position + p.fresh.tokens - 1) / Cache::kPageTokens < p.cache.columns;
    cut(is_listed ? oldest / kTile * kTile : position);
    stage_page = cache.page_at(tile_start(lane_id()));
    new_page = is_padding ? -1 : cache.page_at(position + min(lane_id(), p.fresh.tokens - 1));
    are_lost = !is_padding && !cache.holds(new_page);
  }

  TM_DEVICE static int angles_row(int token) { return token; }

  TM_DEVICE void copy(int stage, KeyTile<kWidth>& tile) {
    const int start = tile_start(stage), page = __shfl_sync(kAllLanes, stage_page, stage % 32);
    if (start < end) {
      const bool is_held = cache.holds(page), is_seen = max(start, oldest) < end;
      are_lost |= is_seen && !is_held;
      const i64 row = is_held ? cache.row_of(page, key_head, false, start) : 0;
      cache.copy(tile.keys, row, oldest - start, is_held ? end - start : 0);
      cache.copy(tile.values, row + Cache::kPageTokens, oldest - start, is_held ? end - start : 0);
    }
    commit_copies();
    if (stage % 32 == 31) stage_page = cache.page_at(tile_start(stage + 1 + lane_id()));
  }

  TM_DEVICE static void landed(KeyTile<kWidth>& tile) { Cache::widen(tile.keys), Cache::widen(tile.values); }

  // The row of the pages, or -1. The whole warp calls these two.
  TM_DEVICE i64 place_of(bool writes, bool is_value, int token) const {
    const int page = __shfl_sync(kAllLanes, new_page, token);
    return writes && cache.holds(page) ? cache.row_of(page, key_head, is_value, position + token) : -1;
  }

  TM_DEVICE uint4 store(i64 row, uint4 words) const {
    return cache.store<OneHead::kLanes>(row, OneHead::chunk(), words);
  }
};

extern "C" __global__ void __launch_bounds__(kThreads) paged_attention(const __grid_constant__ PagedKeys::Params p) {
  decode<PagedKeys>(p);
}
