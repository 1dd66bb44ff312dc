"""Timing by CUDA-graph replay, and the card's two ceilings."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

Call = Callable[[], object]


def replay_us(calls: Sequence[Call], replays: int = 7) -> float:
    """The median time of one call, in microseconds, when all of `calls` are one graph."""
    for call in calls:
        call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for call in calls:
            call()
    torch.cuda.synchronize()
    time.sleep(0.05)  # lets the card cool, so that the order of measurements matters less
    samples = []
    for _ in range(replays):
        events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        for event in events:  # the first replay hides the launch of the second
            graph.replay()
            event.record()
        events[1].synchronize()
        samples.append(events[0].elapsed_time(events[1]))
    return 1e3 * statistics.median(samples) / len(calls)


def wall_us(call: Call, count: int = 200) -> float:
    """The time of one call without a graph, host work included."""
    marks = []
    for repeats in (1, count):
        for _ in range(repeats):
            call()
        torch.cuda.synchronize()
        marks.append(time.perf_counter())
    return 1e6 * (marks[1] - marks[0]) / count


class Ceilings(NamedTuple):
    bytes_per_us: float  # of a large copy, counting reads and writes
    flop_per_us: float  # of a large bf16 product

    @staticmethod
    def measure() -> "Ceilings":
        source, target = torch.randn(2, 1 << 29, device="cuda")
        left, right = torch.randn(2, 8192, 8192, device="cuda", dtype=torch.bfloat16)
        copy_us = replay_us([lambda: torch.abs(source, out=target)] * 2)
        return Ceilings(2 * source.nbytes / copy_us, 2 * 8192**3 / replay_us([lambda: left @ right.T] * 2))

    def floor_us(self, moved_bytes: float, flop: float) -> float:
        return max(moved_bytes / self.bytes_per_us, flop / self.flop_per_us)

    def __str__(self) -> str:
        return (
            f"{torch.cuda.get_device_name()}: {self.bytes_per_us / 1e6:.2f} TB/s, {self.flop_per_us / 1e6:.0f} TFLOP/s"
        )
