"""Rounding of sizes, so that caches, graphs and cuDNN's plans are used again."""

from .._weights.formats import ceil_div


def bucket(size: int, least_step: int) -> int:
    """Rounds up by an eighth at most, or to the least step."""
    step = max(least_step, (1 << size.bit_length()) // 16)
    return ceil_div(size, step) * step


def coarse_bucket(size: int, least_step: int) -> int:
    """Rounds up to a power of two or to one and a half times that, or to the least step."""
    step = max(least_step, (1 << size.bit_length()) // 4)
    return ceil_div(size, step) * step


def row_bucket(rows: int) -> int:
    return rows if rows <= 8 else bucket(rows, 8 if rows <= 32 else 16)


def power_of_two(size: int) -> int:
    return 1 << max(0, size - 1).bit_length()
