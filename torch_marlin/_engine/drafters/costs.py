"""What a pass costs, from the sizes of its weights. No clock is read, so the same call always drafts alike.

A time is in bytes: those that the device could have read from its memory meanwhile. Only ratios are used.
"""

from typing import NamedTuple


class Machine(NamedTuple):
    layer: float  # the time of a layer's launches
    product: float  # that of one token times one weight
    attention: float  # that of one token attending to one byte of keys, besides reading it


# From Qwen3-30B's steps on an H100, at 1 to 128 requests.
GPU = Machine(layer=45e6, product=1 / 75, attention=0.0)
# From Granite 1B's steps on a Zen 3 with AVX2, at 1 to 16 tokens.
CPU = Machine(layer=3e6, product=0.45, attention=1.0)


class Weights(NamedTuple):
    """Those that a pass can read."""

    layers: float = 0
    dense_bytes: int = 0
    dense_values: int = 0
    expert_bytes: int = 0
    expert_values: int = 0
    expert_share: float = 0.0  # that one token takes

    def time(self, machine: Machine, tokens: float, routed: float | None = None) -> float:
        """routed: the tokens that go to experts, if not all."""
        routed = tokens if routed is None else routed
        read = self.dense_bytes + self.expert_bytes * (1 - (1 - self.expert_share) ** routed)
        products = tokens * self.dense_values + routed * self.expert_share * self.expert_values
        return self.layers * machine.layer + read + products * machine.product


class DrafterCost(NamedTuple):
    body: Weights = Weights()
    head: Weights = Weights()
    block_tokens: int | None = None  # of the one pass that gives all drafts. None: a pass gives one
    upkeep: float = 0.0  # what it takes to follow a step of the model, as a share of a pass through the body

    def following(self, machine: Machine, tokens: int) -> float:
        return self.upkeep * self.body.time(machine, tokens)

    def drafting(self, machine: Machine, rows: int, count: int) -> float:
        if count and self.block_tokens is not None:
            return self.body.time(machine, rows * self.block_tokens) + self.head.time(machine, rows * count)
        return count * (self.body.time(machine, rows) + self.head.time(machine, rows))
