"""How a dense product with many tokens is cut into items."""

from collections.abc import Sequence

from ..._runtime.target import Target
from ..._weights.formats import ceil_div
from . import rules
from .tiles import GroupedTile


def token_tiles(tile: GroupedTile, tokens: int, row_blocks: int, target: Target, folded: bool = False) -> int:
    """As many as take no more rounds than the fewest do. They are narrower, and fill the last round."""
    fewest = ceil_div(tokens, tile.max_tokens)
    if tile.teams > 1:  # an idle team leaves its share of the tensor cores to the others
        return fewest
    rounds = ceil_div(fewest * row_blocks, target.sm_count)
    if folded and rounds == 1:  # decoding holds that product up, and a narrower tile decodes as much
        return fewest
    return min(rounds * target.sm_count // row_blocks, ceil_div(tokens, tile.token_step))


def pick_dense_tile(tiles: Sequence[GroupedTile], tokens: int, rows: int, target: Target) -> int:
    """The first tile of one team that holds the tokens once they are spread so, unless they are too few for one."""
    widest = rules.pick_dense_grouped(tiles, tokens, rows, target)
    if tiles[widest].teams > 1:
        return widest
    width = tokens / token_tiles(tiles[widest], tokens, tiles[widest].row_blocks(rows), target)
    return next(index for index, tile in enumerate(tiles) if tile.teams == 1 and width <= tile.max_tokens)
