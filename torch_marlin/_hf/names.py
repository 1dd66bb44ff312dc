"""Where checkpoints name a module differently from transformers' models."""

# An expert's projections, for gated and for ungated experts.
GATED_NAMES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
UNGATED_NAMES = (("up_proj", "down_proj"),)

_OLDER_SPELLINGS = (
    (".mlp.", ".block_sparse_moe."),  # Mixtral
    (".block_sparse_moe.router", ".block_sparse_moe.router.layer"),  # Granite
    (".block_sparse_moe.experts.gate_up_proj", ".block_sparse_moe.input_linear.weight"),
    (".block_sparse_moe.experts.down_proj", ".block_sparse_moe.output_linear.weight"),
)


def spellings(name: str) -> list[str]:
    """The names under which a module or tensor may be stored, the model's own first."""
    return [name, *(name.replace(new, old) for new, old in _OLDER_SPELLINGS if new in name)]


def saved_name(name: str, model_type: str) -> str:
    """The name that other tools expect."""
    return name.replace(*_OLDER_SPELLINGS[0]) if model_type == "mixtral" else name


def saved_projections(gated: bool, model_type: str) -> tuple[str, ...]:
    return GATED_NAMES[model_type == "mixtral"] if gated else UNGATED_NAMES[0]
