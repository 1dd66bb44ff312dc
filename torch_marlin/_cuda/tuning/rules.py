"""The rules that choose a kernel and its tile from a call's sizes."""

import math
from collections.abc import Sequence

from ..._runtime.target import FULL_HOPPER_SMS, Target
from ..._weights.formats import FP8_BLOCK, ceil_div
from ..._weights.layout import SLAB_ROWS, Layout
from .tables import table_for
from .tiles import WHOLE, FewTile, GroupedTile, Sections, Split

MAX_FEW_ROUTES = 64  # few_tokens.cu keeps a bit for each route
MAX_FEW_TOP_K = 16  # and a warp for each slot
MAX_SECTIONS = 32  # kMaxSections of csrc/gemm/progress.cuh
CHUNK_TOKENS = 16384  # longer batches go in pieces, which bounds the scratch memory
MAX_NORMED_TOKENS = 16  # with more, a launch for the norm costs less than repeating it in every block
MAX_FLOAT_TOKENS = 16
MAX_LOW_RANK_TOKENS = 128  # each block of eight reads the factors again
_MAX_ROUTER_TOKENS = 256
_MAX_ROUTER_BLOCK_BYTES = 512 << 10
_MAX_ROUTER_BYTES = 4 << 20
_MAX_ROUTER_TRAFFIC = 16 << 20
_MAX_GRID_Y = 65535
_SECTION_STEP = 256  # columns: a warp of the sum
_SUM_COLUMNS = 42  # summing an output takes an SM as long as so many of its multiplications
_LEAST_SPLIT_WORK = 10**9  # multiplications
_RESERVED_BYTES = 1024  # of an SM's shared memory, for each block
_FLOAT_PIECE, _MAX_FLOAT_WARPS = 128, 16  # see csrc/gemm/floats/product.cuh
_MAX_LAYER_BYTES = 104 << 20  # that a token reads: the most at which one launch was timed
_UNSPLIT_KEYS, _LEAST_SPLIT_KEYS = 512, 64


def pick_grouped(tiles: Sequence[GroupedTile], routes: int, experts: int) -> int:
    """The first tile that holds nearly every expert's tokens, if routes fall at random."""
    mean = routes / experts
    return first_holding(tiles, mean + 2 * math.sqrt(mean))


def pick_fewest(tiles: Sequence[GroupedTile], routes: int, experts: int) -> int:
    """The first tile that takes most experts' tokens in the fewest pieces, for a product that decoding holds up."""
    mean = routes / experts
    pieces = [math.ceil((mean + 0.5 * math.sqrt(mean)) / tile.max_tokens) for tile in tiles]
    return pieces.index(min(pieces))


def pick_fp8(tiles: Sequence[GroupedTile], routes: int, experts: int) -> int:
    """A tile that is wider than its tokens costs up to 7%, so beyond the second it must save pieces."""
    which = pick_grouped(tiles, routes, experts)
    return which if which < 2 else 1 + pick_fewest(tiles[1:], routes, experts)


def has_short_groups(*layouts: Layout) -> bool:
    """Whether the rows of any have several scales under one scale of an FP8 token."""
    return any(layout.scale_bytes and layout.scale_group < FP8_BLOCK for layout in layouts)


def first_holding(tiles: Sequence[GroupedTile], tokens: float) -> int:
    return next((index for index, tile in enumerate(tiles) if tokens <= tile.max_tokens), len(tiles) - 1)


def pays_to_start_early(tile: GroupedTile, down: Layout, experts: int, routes: int, target: Target) -> bool:
    """A down product of one round ends no sooner, since its last item waits for all of the first product."""
    token_tiles = max(min(experts, routes), routes // tile.max_tokens)
    return target.has_dependent_launch and token_tiles * tile.row_blocks(down.rows) > tile.teams * target.sm_count


def pick_sections(
    tile: GroupedTile, down: Layout, experts: int, routes: int, inner_bytes: int, target: Target
) -> Sections:
    """Several if the routes' outputs would leave L2, while the inner activations, which each section reads, stay."""
    l2_bytes, route_bytes = table_for(target).l2_bytes, 2 * routes * down.rows
    if 2 * route_bytes <= l2_bytes or 4 * inner_bytes > l2_bytes:
        return WHOLE
    blocks = tile.row_blocks(down.rows)
    widths = {n: blocks // n * tile.slabs * SLAB_ROWS for n in range(2, MAX_SECTIONS + 1) if blocks % n == 0}
    fitting = [n for n, width in widths.items() if width % _SECTION_STEP == 0 and 6 * route_bytes <= n * l2_bytes]
    if not fitting:
        return WHOLE
    # The sum's share of the time, if the tensor cores hold the product up, and if its weights' bytes do.
    by_arithmetic = _SUM_COLUMNS / max(down.columns, 256)
    by_bytes = 0.8 * route_bytes / (experts * down.expert_bytes)
    share = min(by_arithmetic, by_bytes)
    return Sections(fitting[0], widths[fitting[0]], round(share * target.sm_count))


def takes_few_path(tokens: int, top_k: int, experts: int) -> bool:
    """Sorting pays once many routes share an expert, or the weights take long enough to hide it."""
    routes = tokens * top_k
    return top_k <= MAX_FEW_TOP_K and routes <= MAX_FEW_ROUTES and (tokens == 1 or 2 * routes <= experts)


def fits_grid(tile: FewTile, *layouts: Layout) -> bool:
    """For the down and dense roles, whose blocks of rows lie along the grid's y."""
    return sum(map(tile.row_blocks, layouts)) <= _MAX_GRID_Y


def warp_k_tiles(tile: FewTile, layout: Layout, target: Target, blocks: int, slots: int, most: int) -> int:
    """Each warp's share of K. Blocks have up to 8 warps of 8 k tiles or more, unless that leaves the GPU part empty.

    Blocks start on whichever SM the previous kernel leaves first, so a grid with room to spare spreads unevenly.
    """
    table = table_for(target)
    sm_warps = table.up_warps if tile.role == "up" else table.other_warps
    wanted = target.sm_count * sm_warps // tile.tiles
    splits = 1
    while 2 * splits * slots <= 8 and 16 * splits <= layout.k_tiles:
        splits *= 2
    while blocks * splits * slots < wanted:
        splits *= 2
    splits = max(1, min(splits, most, layout.k_tiles // 4))
    return ceil_div(layout.k_tiles, 2 * splits) * 2  # whole groups of 128


def pick_dense_few(tokens: int, layout: Layout, target: Target) -> int | None:
    """The largest of the table's `few_dense` that gives most SMs a block, or None for the grouped product."""
    tiles = table_for(target).few_dense
    if tokens <= tiles[0].max_tokens:
        return 0 if fits_grid(tiles[0], layout) else None
    narrow, wide = (ceil_div(tokens, tile.max_tokens) * tile.row_blocks(layout) for tile in tiles[2:])
    if narrow > 4 * target.sm_count:
        return None
    if tokens > tiles[2].max_tokens and 4 * wide >= 3 * target.sm_count:
        return 3
    return 2 if 4 * narrow >= 3 * target.sm_count else 1


def pick_small(tokens: int, layouts: Sequence[Layout], target: Target) -> int | None:
    """The first of the table's `small` whose blocks all run at once, unless the weights take long to stream."""
    table = table_for(target)
    weights = sum(layout.rows * layout.columns for layout in layouts)
    most_weights = (12 if tokens <= 8 else 18 if tokens <= 16 else 32) << 20
    if tokens <= table.few_dense[0].max_tokens or weights > most_weights:
        return None
    is_long = layouts[0].k_tiles > 64
    for index, tile in enumerate(table.small):
        blocks = ceil_div(tokens, tile.max_tokens) * sum(map(tile.row_blocks, layouts))
        if 4 * blocks > (5 if index == 0 else 4) * target.sm_count:  # the first is so light that some SMs can take two
            continue
        if tokens <= 16 and (tile.max_tokens > 16 or (is_long and 2 * blocks <= target.sm_count)):
            return None
        may_split = len(layouts) == 1 and (is_long or tile.max_tokens > 64)
        return None if may_split and pick_split(tokens, layouts[0], target) else index
    return None


def spreading_bytes(target: Target, blocks: int) -> int:
    """The shared memory for a block that keeps a grid from crowding on the SMs that fall free first."""
    return (target.shared_bytes + _RESERVED_BYTES) // (ceil_div(blocks, target.sm_count) + 1)


def pick_dense_grouped(tiles: Sequence[GroupedTile], tokens: int, rows: int, target: Target) -> int:
    """The widest tile that still gives most SMs some work."""
    items = [ceil_div(tokens, tile.max_tokens) * tile.row_blocks(rows) for tile in tiles]
    return max((index for index, count in enumerate(items) if 2 * count >= target.sm_count), default=0)


def pick_split(tokens: int, layout: Layout, target: Target) -> Split | None:
    """For a long K and enough work to hide a second launch, unless whole items fill the GPU."""
    table = table_for(target)
    is_worth_it = tokens > 16 and layout.k_tiles >= 64 and tokens * layout.rows * layout.columns >= _LEAST_SPLIT_WORK
    if table.split is None or not is_worth_it:
        return None
    whole = table.grouped[pick_dense_grouped(table.grouped, tokens, layout.rows, target)]
    fills_the_gpu = 5 * ceil_div(tokens, whole.max_tokens) * whole.row_blocks(layout.rows) >= 4 * target.sm_count
    if fills_the_gpu and pick_dense_few(tokens, layout, target) is None:
        return None

    def cost(split: Split) -> float:
        """A block's k tiles times its tokens, with as much for decoding as 45 tokens take, and the shares' traffic."""
        multiplying = layout.k_tiles / split.shares * (45 + tokens / split.token_tiles)
        return multiplying + split.shares * tokens * layout.rows / 1200

    candidates = []
    for token_tiles in (ceil_div(tokens, table.split.max_tokens) << more for more in range(3)):
        most = min(target.sm_count // (token_tiles * table.split.row_blocks(layout.rows)), layout.k_tiles // 4)
        has_no_empty_tile = (token_tiles - 1) * ceil_div(tokens, 8 * token_tiles) * 8 < tokens
        for shares in (most, most // 2):
            if shares > 1 and has_no_empty_tile:
                share = 2 * ceil_div(layout.k_tiles, 2 * shares)
                candidates.append(Split(ceil_div(layout.k_tiles, share), token_tiles))
    return min(candidates, key=cost, default=None)


def float_warps(target: Target, blocks: int, columns: int, registers: int, most: int = _MAX_FLOAT_WARPS) -> int:
    """As many as let all blocks run at once, but at least four. Then the fewest that take as few rounds along K."""
    sm_warps = 65536 // (32 * registers) // 4 * 4
    most = max(4, min(most, sm_warps // ceil_div(max(blocks, 1), target.sm_count)))
    pieces = ceil_div(columns, _FLOAT_PIECE)
    return ceil_div(pieces, ceil_div(pieces, most))


def fuses_router(weight_bytes: int, blocks: int) -> bool:
    """Whether one cluster of so many blocks reads it as fast as cuBLAS does."""
    return weight_bytes <= min(blocks * _MAX_ROUTER_BLOCK_BYTES, _MAX_ROUTER_BYTES)


def fuses_routing(weight_bytes: int, tokens: int, clusters: int) -> bool:
    """Each cluster reads the whole weight."""
    return tokens <= _MAX_ROUTER_TOKENS and clusters * weight_bytes <= _MAX_ROUTER_TRAFFIC


def router_steps(columns: int, is_wide: bool) -> int:
    """Of 32 columns, that a warp holds. Eight warps fit an SM beside the product before them, and so start early."""
    return 8 if not is_wide and 8 * _FLOAT_PIECE < columns <= 16 * _FLOAT_PIECE else 4


def router_warps(target: Target, blocks: int, columns: int, registers: int, steps: int) -> int:
    if steps > 4:
        return ceil_div(columns, 32 * steps)
    return float_warps(target, blocks, columns, registers, 8 if columns <= 16 * _FLOAT_PIECE else _MAX_FLOAT_WARPS)


def takes_layers_at_once(target: Target, layer_bytes: int) -> bool:
    """Whether one token's layers are faster in one launch. That is known only for Hopper's largest chip."""
    return target.has_wgmma and target.sm_count == FULL_HOPPER_SMS and layer_bytes <= _MAX_LAYER_BYTES


def attention_stages(stage_bytes: int) -> int:
    """Few enough that two blocks share an H100's SM."""
    return min(4, max(2, (96 << 10) // stage_bytes))


def is_small_attention(target: Target, row_tiles: int, keys: int) -> bool:
    """Whether each tile of rows can have an SM for all its keys."""
    return keys <= _UNSPLIT_KEYS and row_tiles <= target.sm_count


def key_splits(target: Target, blocks: int, keys: int, blocks_per_sm: int = 2) -> int:
    """So many as fill the SMs, unless the keys are so few that the launch to merge the splits would cost more."""
    if keys <= _UNSPLIT_KEYS or not blocks:
        return 1
    return max(1, min(blocks_per_sm * target.sm_count // blocks, keys // _LEAST_SPLIT_KEYS))


def store_blocks(turns: int, tokens: int, target: Target) -> int:
    """The blocks that share a token's turns, which would each wait for memory. The more turns, the more blocks pay."""
    if turns < 4:
        return turns if tokens <= 2 * target.sm_count else 1
    return min(turns, ceil_div(min(8, 2 * (turns - 1)) * target.sm_count, tokens or 1))
