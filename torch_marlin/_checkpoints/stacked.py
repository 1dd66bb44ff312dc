"""compressed-tensors' packed formats, where one tensor holds all the experts."""

from dataclasses import replace

from .files import Entry, Tensors
from .matrix import Matrix
from .readers import choose_reader
from .settings import Settings

_SUFFIXES = ("packed", "scale", "zero_point", "g_idx", "global_scale")


def _of_expert(entry: Entry, expert: int) -> Entry:
    return replace(entry, shape=entry.shape[1:], fetch=lambda key: entry.fetch(key)[expert])


def read_stacked_packed(
    tensors: Tensors, settings: Settings, name: str, experts: int, rows: int, columns: int
) -> list[Matrix]:
    """`name` with `_packed`, `_scale` and so on. Each is a stack of what one matrix would have."""
    stacks = {suffix: tensors[f"{name}_{suffix}"] for suffix in _SUFFIXES if f"{name}_{suffix}" in tensors}
    for entry in stacks.values():
        if entry.shape[:1] != (experts,):
            raise ValueError(f"{entry.name}: must hold {experts} experts, got shape {list(entry.shape)}")
    owner, _, projection = name.removesuffix(".weight").rpartition(".")
    names = [f"{owner}.{expert}.{projection}" for expert in range(experts)]
    entries = {
        f"{each}.weight_{suffix}": _of_expert(entry, expert)
        for expert, each in enumerate(names)
        for suffix, entry in stacks.items()
    }
    apart = Tensors(entries, entries.__getitem__, tensors.where)
    apart.other_names = lambda _: [name, owner]
    reader = choose_reader(apart, settings)
    matrices = [matrix for each in names if (matrix := reader(each, rows, columns))]
    if len(matrices) < experts:
        raise ValueError(f"{name}: is stored quantized, but not in a way that the quantization settings describe")

    unused = {entries[key].name for key in apart.unclaimed()}
    for entry in stacks.values():
        if entry.name not in unused:
            tensors.claim(entry.name, (entry.dtype,), entry.shape)
    tensors.claim_if_present(f"{name}_shape", ("I64", "I32"), (2,), (3,), (experts, 2))
    return matrices
