"""What the drafters with checkpoints of their own share: loading, pickling, and RoPE."""

import os
from collections.abc import Collection
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..._checkpoints.files import FLOATS, Tensors
from ..._checkpoints.folder import CONFIG_FILE, Folder, find_folder
from ..._checkpoints.readers import choose_reader, quantized_projection
from ..._checkpoints.settings import take_settings
from ..._checkpoints.sizes import check_sizes
from ..._checkpoints.stored import StoredWeight
from ..._engine.drafters import Proposer
from ...nn import Linear
from ..experts import require_transformers
from ..prediction_layers import UNNEEDED
from .config import flattened
from .pairing import Pairing

Kind = TypeVar("Kind", bound="StoredDrafter")

_SPARE = ("embed_tokens.weight", "lm_head.weight", "t2d", "d2t")  # copies of the target's, and what training needs
_PACKED = ("fc", "lm_head", *(f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")))


class StoredDrafter(torch.nn.Module):
    frequency_bits: Tensor
    norm: torch.nn.RMSNorm
    _source: dict[str, Any]

    def _set_rope(self, head_dim: int, settings: dict[str, Any]) -> None:
        """After all the modules."""
        transformers = require_transformers()
        with torch.device("cpu"):
            rope = transformers.models.qwen3.modeling_qwen3.Qwen3RotaryEmbedding(
                transformers.Qwen3Config(head_dim=head_dim, **settings)
            )
        self._rope_scale = float(rope.attention_scaling)
        # Held as integers, so that a change of dtype cannot round them.
        self.register_buffer("frequency_bits", rope.inv_freq.float().view(torch.int32), persistent=False)
        if not self.norm.weight.is_meta:
            self.to(self.norm.weight.device)

    def _fill_angles(self, table: Tensor) -> None:
        angles = torch.arange(table.shape[1], device=table.device)[:, None] * self.frequency_bits.view(torch.float32)
        table.copy_(torch.stack((angles.cos(), angles.sin())) * self._rope_scale)

    @classmethod
    def from_pretrained(
        cls: type[Kind],
        name_or_folder: str | os.PathLike[str],
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        revision: str | None = None,
    ) -> Kind:
        """Loads a folder, or a name on the Hugging Face Hub. `dtype` is the checkpoint's unless given.

        Projections that are stored quantized stay packed.
        """
        folder = find_folder(name_or_folder, revision=revision)
        return folder.read_whole(lambda files: cls._read(files, device, dtype))

    @classmethod
    def _config_for(cls, raw: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
        """A checkpoint's config, checked, and with what only the names of its tensors tell."""
        raise NotImplementedError

    @classmethod
    def _stored_names(cls, key: str) -> list[str]:
        return [f"{prefix}{key}{suffix}" for prefix in ("", "model.") for suffix in ("", ".weight")]

    @classmethod
    def _read(cls: type[Kind], folder: Folder, device: torch.device | str | None, dtype: torch.dtype | None) -> Kind:
        raw = folder.json(CONFIG_FILE)
        settings = take_settings(folder, raw)
        tensors = Tensors.in_files(folder.weight_files(), folder.path, folder.weight_map())
        config = cls._config_for(raw, {name.removeprefix("model.") for name in tensors.names})
        sizes = {key: value for key, value in flattened(config).items() if key != "num_target_layers"}
        check_sizes(sizes, folder.path / CONFIG_FILE, len(tensors))
        with torch.device("meta"):
            drafter = cls(config)
        device = torch.empty(0, device=device).device
        reader = choose_reader(tensors, settings)
        quantized = {f"{stem}.weight": stem for name in tensors.names if (stem := quantized_projection(tensors, name))}
        entries = {}
        weights = {}
        for key, empty in drafter.state_dict().items():
            name = next((name for name in cls._stored_names(key) if name in tensors or name in quantized), key)
            if name not in quantized:
                entries[key] = tensors.claim(name, FLOATS if empty.is_floating_point() else ("I64", "I32"), empty.shape)
            elif empty.dim() != 2 or (matrix := reader(quantized[name], *empty.shape)) is None:
                raise ValueError(f"{name}: is stored quantized, but not in a way that the config describes")
            else:
                weights[key] = StoredWeight([matrix], device)
        tensors.check_all_used(lambda name: name.removeprefix("model.") in _SPARE or bool(UNNEEDED.fullmatch(name)))

        dtype = dtype or entries.get("fc.weight", entries["norm.weight"]).read().dtype
        values = {key: entry.read() for key, entry in entries.items()}
        values = {
            key: each.to(device, dtype if each.is_floating_point() else torch.int64, copy=True)
            for key, each in values.items()
        }
        state: dict[str, Any] = {}
        for key, weight in weights.items():
            owner = key.removesuffix(".weight")
            if owner.rpartition(".")[2] in _PACKED and weight.shape[0] % 8 == 0:
                state[owner] = Linear(weight.read(), values.pop(f"{owner}.bias", None))
            else:
                values[key] = weight.dequantize().to(device, dtype)
        drafter.__setstate__(state | values)
        return drafter.eval()

    def __reduce__(self) -> tuple[Any, ...]:
        packed = {name: module for name, module in self.named_modules() if isinstance(module, Linear)}
        inside = tuple(f"{name}." for name in packed)
        floats = {key: tensor for key, tensor in self.state_dict().items() if not key.startswith(inside)}
        return type(self), (self._source,), packed | floats

    def __setstate__(self, state: dict[str, Any]) -> None:
        """state: the tensors, and the packed layers, by name."""
        tensors: dict[str, Any] = {}
        for name, value in state.items():
            if isinstance(value, Linear):
                self.set_submodule(name, value)
                tensors |= value.state_dict(prefix=f"{name}.")
            else:
                tensors[name] = value
        self.load_state_dict(tensors, assign=True)
        self.to(self.norm.weight.device)

    def _check_fits(self, target: Any, valid_vocab: int, draft_tokens: int | None) -> None:
        raise NotImplementedError

    def _describe(self, pairing: Pairing) -> Proposer:
        raise NotImplementedError
