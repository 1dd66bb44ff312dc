"""`AuxHiddenCapture`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from .. import ops
from .._cuda.sampling.capture_hidden import CaptureHidden
from .._runtime.spec import Spec
from .._runtime.target import Target
from .._taps import are_taps, tapped
from ..meta.checks import require_tensors


class AuxHiddenCapture(torch.nn.Module):
    """One buffer [max_tokens, taps * hidden] for the residual stream after some of a model's layers.

    Layer -1 is the embedding's output. The buffer never moves and nothing is counted in Python, so
    graphs of every size can share it. The next pass overwrites it.
    """

    buffer: Tensor

    def __init__(
        self,
        layer_ids: Sequence[int],
        hidden_size: int,
        max_tokens: int,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        if not are_taps(layer_ids):
            raise ValueError(f"layer_ids: must rise strictly from -1 or more, got {list(layer_ids)}")
        self.layer_ids, self.hidden_size = tuple(layer_ids), hidden_size
        with torch.inference_mode(False):
            buffer = torch.zeros(max_tokens, len(layer_ids) * hidden_size, dtype=dtype, device=device)
        self.register_buffer("buffer", buffer, persistent=False)

    def forward(self, layer_id: int, hidden: Tensor, residual: Tensor | None = None) -> None:
        """Copies hidden + residual, [..., hidden], if the layer is one of the taps."""
        if layer_id not in self.layer_ids:
            return
        require_tensors(hidden=hidden)
        if hidden.shape[-1] != self.hidden_size:
            raise ValueError(f"hidden: last dimension must be {self.hidden_size}, got {hidden.shape[-1]}")
        residual = None if residual is None else residual.detach().reshape(-1, self.hidden_size)
        ops.capture_hidden(
            self.buffer, self.layer_ids.index(layer_id), hidden.detach().reshape(-1, self.hidden_size), residual
        )

    def read(self, tokens: int) -> Tensor:
        """A view [tokens, taps * hidden] of the last pass."""
        if not 0 <= tokens <= len(self.buffer):
            raise ValueError(f"tokens: must lie in 0..{len(self.buffer)}, got {tokens}")
        return self.buffer[:tokens]

    @contextmanager
    def attached(self, layers: Sequence[torch.nn.Module]) -> Iterator[None]:
        """Hooks the taps into decoder layers that take and return the residual stream, as transformers' do."""
        if self.layer_ids[-1] >= len(layers):
            raise ValueError(f"layer_ids: must be below the model's {len(layers)} layers, got {list(self.layer_ids)}")
        with tapped(layers, self.layer_ids, self):
            yield

    def _cuda_kernels(self, dtype: torch.dtype, target: Target) -> list[Spec]:
        return [CaptureHidden()]

    def extra_repr(self) -> str:
        return f"layer_ids={list(self.layer_ids)}, hidden_size={self.hidden_size}, max_tokens={len(self.buffer)}"
