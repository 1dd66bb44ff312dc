"""What both engines lack on a CPU: libraries that serving text never calls, and the recurrent layers' kernels."""

import importlib.abc
import importlib.util
import sys
import types

import torch
import transformers  # noqa: F401  It must find out that torchvision is absent before that is stood in.
from torch.nn.functional import silu, softplus


class Absent(types.ModuleType):
    """Anything can be imported from it, and nothing called."""

    __path__ = ()

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Absent(f"{self.__name__}.{name}")

    def __call__(self, *args, **kwargs):
        raise NotImplementedError(f"{self.__name__} has no stand-in")


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, packages):
        self.packages = tuple(f"{package}." for package in packages)

    def find_spec(self, name, path, target=None):
        return importlib.util.spec_from_loader(name, self) if f"{name}.".startswith(self.packages) else None

    def create_module(self, spec):
        return Absent(spec.name)

    def exec_module(self, module):
        pass


def absent(*packages):
    sys.meta_path.insert(0, Finder(packages))


def convolution_step(window, x, weight, bias):
    """One token, with SiLU. window: [channels, taps - 1], changed in place. weight: [channels, taps]."""
    taps = torch.cat([window, x[:, None]], 1)
    window.copy_(taps[:, 1:])
    return silu((taps * weight).sum(1) + (0 if bias is None else bias))


def mamba_step(state, x, dt, A, B, C, D):
    """One token. state: [heads, width, size], changed in place. x: [heads, width]. B, C: [groups, size]."""
    B, C = (each.repeat_interleave(len(x) // len(each), 0)[:, None] for each in (B, C))
    state.copy_(state * (dt * A).exp()[:, None, None] + (dt[:, None] * x)[..., None] * B)
    return (state * C).sum(-1) + D.view(-1, 1) * x


def delta_step(layer, state, qkv, a, b):
    """One token of Qwen's gated delta rule. state: [heads, value width, key width], changed in place."""
    heads, width, key_width = state.shape
    v = qkv[-heads * width :].view(heads, width)
    qk = qkv[: -heads * width].view(2, -1, 1, key_width)
    qk = qk * (qk.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    q, k = qk.repeat_interleave(heads // qk.shape[1], 1)
    state *= (-layer.A_log.exp() * softplus(a + layer.dt_bias)).exp()[:, None, None]
    state += ((v - (state * k).sum(-1)) * b[:, None].sigmoid())[..., None] * k
    return (state * q).sum(-1) * key_width**-0.5
