"""`RunningRequests`."""

import torch
from torch import Tensor

from .. import ops
from .._cuda.sampling.commit_tokens import CommitTokens
from .._runtime.spec import Spec
from .._runtime.target import Target
from ..meta.checks import require_tensors
from ._shared import check_counts


class RunningRequests(torch.nn.Module):
    """Each request's newest token and its position, in buffers that a captured step reads and moves on.

    Write to `anchors` and `positions`, both int64 [max_requests], to start a request. They are no part of the
    state dict.
    """

    anchors: Tensor
    positions: Tensor

    def __init__(self, max_requests: int, device: torch.device | str | None = None) -> None:
        super().__init__()
        check_counts(max_requests=max_requests)
        with torch.inference_mode(False):
            for name in ("anchors", "positions"):
                zeros = torch.zeros(max_requests, dtype=torch.int64, device=device)
                self.register_buffer(name, zeros, persistent=False)

    def forward(self, tokens: Tensor, scores: Tensor, active: Tensor | None = None) -> Tensor:
        """Moves the first B requests on, and returns the report. See `ops.commit_tokens`."""
        require_tensors(tokens=tokens, scores=scores)
        if tokens.dim() != 2 or tokens.shape[0] > len(self.anchors):
            raise ValueError(
                f"tokens: must be [requests, slots + 1] for at most {len(self.anchors)} requests, "
                f"got shape {list(tokens.shape)}"
            )
        requests = tokens.shape[0]
        report = tokens.new_empty((*tokens.shape, 2), dtype=torch.float64)
        anchors = self.anchors[:requests]
        # Tracing a write to a slice asks whether it is the whole buffer, and the graph holds for only one answer.
        written = anchors.clone() if torch.compiler.is_compiling() else anchors
        ops.commit_tokens(written, self.positions[None, :requests], report, tokens, scores, active)
        if written is not anchors:
            anchors.copy_(written)
        return report

    def _cuda_kernels(self, dtype: torch.dtype, target: Target) -> list[Spec]:
        return [CommitTokens()]

    def extra_repr(self) -> str:
        return f"max_requests={len(self.anchors)}"
