"""Error-compensated rounding: each column is rounded so as to undo the errors of those that were rounded before it.

The method is GPTQ's (Frantar et al.), in the form of QuIP's LDLQ (Chee et al.), which needs no inverse. With errors D
[N, K] and the inputs' second moments H = L Lᵀ, the output's squared error is |D L|². Column k of D L holds only the
errors of columns k and up. So going from the last column to the first, each can aim at the value that makes it zero.

The columns with the largest inputs go first. Groups and their scales are fixed beforehand, so there is no `g_idx`.
"""

from dataclasses import replace

import torch
from torch import Tensor

from .formats import PER_CHANNEL, Format
from .layout import Layout
from .plain import Plain
from .rounding import round_to_nearest

_CLIPPINGS = (1.05, 0.95, 0.9, 0.85, 0.8, 0.75)
_DAMPING = 0.01
_ROUNDING = 1e-4  # of each diagonal element, for what float32 has lost of the moments
_LEAST_STEP = 1e-37  # stands in for a step of zero, whose codes do not matter
_PIECE_ELEMENTS = 1 << 27


def round_with_compensation(weight: Tensor, moments: Tensor, layout: Layout) -> Plain:
    """weight: [E, N, K]. moments: float32 [E, K, K], in which an ordinary column's diagonal element is about 1 or more.

    A matrix whose moments cannot be factored is rounded to nearest. No step waits for the device.
    """
    experts, rows, columns = weight.shape
    order = moments.diagonal(dim1=1, dim2=2).argsort(stable=True)
    places = order.argsort()
    factor = _factor(moments, order)
    pivots = factor.diagonal(dim1=1, dim2=2).clone()
    feedback = factor.div_(pivots[:, None]).mT
    # What later columns cannot undo of a column's error costs its pivot's square.
    plain = round_to_nearest(weight, layout, _CLIPPINGS, importance=pivots.square().gather(1, places))

    steps, minima = plain.steps(), plain.minima()
    steps = torch.where(steps == 0, _LEAST_STEP, steps)
    all_zeros = plain.zeros if minima is None else -minima / steps
    groups = order // (columns if layout.group_size == PER_CHANNEL else layout.group_size)
    each = torch.arange(experts, device=weight.device)[:, None]
    codes = torch.empty_like(plain.codes)
    height = max(1, _PIECE_ELEMENTS // (experts * columns))
    for top in range(0, rows, height):
        part = slice(top, top + height)
        zeros = None if all_zeros is None else all_zeros[:, part].mT.contiguous()[each, groups]
        values = weight[:, part].mT[each, order].contiguous().float()
        sweep = _Sweep(layout.format, feedback, values, steps[:, part].mT.contiguous()[each, groups], zeros)
        codes[:, part] = sweep.codes()[each, places].mT
    return replace(plain, codes=codes)


def _factor(moments: Tensor, order: Tensor) -> Tensor:
    """Lower triangular [E, K, K], of the damped moments in this order."""
    ordered = moments.gather(1, order[:, :, None].expand_as(moments)).gather(2, order[:, None].expand_as(moments))
    ordered.diagonal(dim1=1, dim2=2).mul_(1 + _ROUNDING).add_(_DAMPING)
    factor, failures = torch.linalg.cholesky_ex(ordered)
    del ordered
    has_failed = (failures != 0) | ~factor.sum((1, 2)).isfinite()
    factor.masked_fill_(has_failed[:, None, None], 0)
    factor.diagonal(dim1=1, dim2=2).masked_fill_(has_failed[:, None], 1)
    return factor


class _Sweep:
    """Rounds values [E, K, N], a column of all matrices at a time. Steps and zeros have the same shape.

    feedback: [E, K, K], how much of a later column's error each column takes on.
    """

    def __init__(self, format: Format, feedback: Tensor, values: Tensor, steps: Tensor, zeros: Tensor | None) -> None:
        self._format = format
        self._feedback = feedback
        self._aims = values  # each becomes its rounding, in steps
        self._errors = values.clone()  # each is the weight until it is rounded
        self._steps = steps
        self._zeros = zeros

    def codes(self) -> Tensor:
        self._round(0, self._aims.shape[1])
        if self._zeros is not None or self._format.middle:
            self._aims += self._format.middle if self._zeros is None else self._zeros
        return self._format.code.nearest(self._aims)

    def _round(self, start: int, stop: int) -> None:
        """By halves, so that nearly all of the arithmetic lies in a few large products."""
        if stop - start == 1:
            aims = self._aims[:, start]
            steps = self._steps[:, start]
            self._format.round_(aims.div_(steps), None if self._zeros is None else self._zeros[:, start])
            self._errors[:, start].addcmul_(aims, steps, value=-1)
            return
        middle = (start + stop) // 2
        self._round(middle, stop)
        feedback = self._feedback[:, start:middle, middle:stop]
        if stop - middle == 1:
            self._aims[:, start:middle].addcmul_(feedback, self._errors[:, middle:stop])
        else:
            self._aims[:, start:middle].baddbmm_(feedback, self._errors[:, middle:stop])
        self._round(start, middle)
