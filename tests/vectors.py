"""Inputs and results made by other libraries. See data/vectors/README.md."""

from pathlib import Path

from safetensors.torch import load_file

FOLDER = Path(__file__).parent / "data" / "vectors"


def case_names(file):
    return sorted({key.partition(".")[0] for key in load_file(FOLDER / f"{file}.safetensors")})


def load_case(file, case, device="cpu"):
    """A case's tensors by name; those without dimensions are integer arguments."""
    tensors = load_file(FOLDER / f"{file}.safetensors")
    own = {key.partition(".")[2]: value for key, value in tensors.items() if key.partition(".")[0] == case}
    return {name: value.to(device) if value.dim() else int(value) for name, value in own.items()}
