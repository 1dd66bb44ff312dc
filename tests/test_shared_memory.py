"""An op refuses to write a tensor that shares memory with another of its arguments."""

import itertools
import random

import pytest
import torch
from samples import SAMPLES
from test_registration import recorded_call

from torch_marlin.meta.overlap import find_overlap

WRITING = [name for name in SAMPLES if getattr(torch.ops.marlin, name).default._schema.is_mutable]


def random_view(memory, draws):
    """With the bytes of its elements."""
    typed = memory.view(draws.choice([torch.uint8, torch.int16, torch.int64]))
    shape = [draws.choice([0, *[1, 2, 3, 4] * 5]) for _ in range(draws.randrange(4))]
    strides = [draws.randrange(12) for _ in shape]
    offset = draws.randrange(48 // typed.itemsize)
    places = torch.arange(len(memory)).view(-1, typed.itemsize)
    own = places.as_strided((*shape, typed.itemsize), (*(each * typed.itemsize for each in strides), 1))
    return typed.as_strided(shape, strides, offset), (own + offset * typed.itemsize).flatten().tolist()


def test_overlap_is_found_to_the_byte():
    memory = torch.zeros(2048, dtype=torch.uint8)
    draws = random.Random(0)
    outcomes = set()
    for _ in range(5000):
        first, first_bytes = random_view(memory, draws)
        second, second_bytes = random_view(memory, draws)
        want = None
        if len(set(first_bytes)) < len(first_bytes):
            want = "first: is written, so no two of its elements may share memory"
        elif set(first_bytes) & set(second_bytes):
            want = "first: is written, so it must not overlap second"
        message = find_overlap((first, second), {0: "first"}, {0: "first", 1: "second"})
        assert (message and message.partition(", got")[0]) == want
        outcomes.add(want)
    assert len(outcomes) == 3


def in_one_storage(first, second, gap_bytes):
    """Copies of both. The second starts so far after the first one's end."""
    start = first.nbytes + -first.nbytes % 16 + gap_bytes
    memory = first.new_zeros(max(first.nbytes, start + second.nbytes), dtype=torch.uint8)
    parts = ((first, memory[: first.nbytes]), (second, memory[start : start + second.nbytes]))
    return [part.view(each.dtype).view(each.shape).copy_(each) for each, part in parts]


@pytest.mark.parametrize("name", [name for name in WRITING if name != "capture_hidden"])
def test_every_written_tensor_is_checked_against_every_other(device, name):
    op, args, _ = recorded_call(device, name, 5)
    arguments = op._schema.arguments
    tensors = [at for at, arg in enumerate(args) if isinstance(arg, torch.Tensor)]
    pairs = [pair for pair in itertools.permutations(tensors, 2) if arguments[pair[0]].is_write]
    assert pairs
    for written, other in pairs:
        placed = list(args)
        placed[written], placed[other] = in_one_storage(args[written], args[other], 0)
        op(*placed)  # so the next call is a repeated one
        placed[written], placed[other] = in_one_storage(args[written], args[other], -16)
        names = f"({arguments[written].name}|{arguments[other].name})"
        with pytest.raises(ValueError, match=f"^{names}: is written, so it must not overlap {names}, got"):
            op(*placed)
