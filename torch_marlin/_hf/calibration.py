"""Runs a model's own code on calibration text, and has each layer packed when the text reaches it.

Each batch's forward pass has a thread, and only one thread runs at a time. A pass stops when it calls a layer that is
still to be packed. Once all wait there, the layer is packed from their inputs, and they go on with its outputs. So one
pass serves any family, each layer sees the errors of those before it, and only that layer's floats need be in memory.
"""

import threading
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import blocks
from .texts import Batch, into_batches
from .wrappers import lm_head

Calls = list[tuple[Tensor, ...]]  # a layer's arguments [tokens, ...] in each batch
Pack = Callable[[str, Calls | None], None]  # replaces the module of a name
_BATCH_TOKENS = 4096
_MOST_BATCHES = 32  # or so. On a GPU each thread gets its own workspace for products
_END = object()


class _Ended(BaseException):
    """Unwinds a pass. The model's code must not catch it."""


class _Call(NamedTuple):
    name: str
    arguments: tuple[Tensor, ...]


class _Pass(threading.Thread):
    def __init__(self, model: Any, batch: Batch) -> None:
        super().__init__(daemon=True)
        self.batch = batch
        self.call: _Call | None = None  # at which it waits
        self._forward = partial(model, **batch.arguments(model))
        device = model.get_input_embeddings().weight.device
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._calls: SimpleQueue[_Call | BaseException | None] = SimpleQueue()
        self._results: SimpleQueue[Any] = SimpleQueue()

    def run(self) -> None:
        try:
            with torch.no_grad(), ExitStack() as stack:
                if self._stream is not None:
                    stack.enter_context(torch.cuda.stream(self._stream))
                self._forward()
        except _Ended:
            pass
        except BaseException as error:
            self._calls.put(error)
        self._calls.put(None)

    def wait_at(self, call: _Call) -> Tensor:
        """In its own thread."""
        self._calls.put(call)
        if (result := self._results.get()) is _END:
            raise _Ended
        return result

    def advance(self, result: Tensor | None = None) -> None:
        """Starts it, or gives it the result of its call, and returns when it waits again."""
        self.call = None
        if result is None:
            self.start()
        else:
            self._results.put(result)
        if isinstance(outcome := self._calls.get(), BaseException):
            raise outcome
        self.call = outcome

    def end(self) -> None:
        if self.is_alive():
            self._results.put(_END)
            self.join()
        self.call = None


def _stop_at(name: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not isinstance(thread := threading.current_thread(), _Pass):
        return forward(*args, **kwargs)
    return thread.wait_at(_Call(name, (*args, *kwargs.values())))


@contextmanager
def _stopping(model: Any, name: str) -> Iterator[None]:
    module = model.get_submodule(name)
    block = model.get_submodule(name.rpartition(".")[0])
    own = vars(module).get("forward")  # accelerate's
    vars(module)["forward"] = partial(_stop_at, name, module.forward)
    block_class = type(block)
    is_routed = blocks.route_tokens(block, module)
    try:
        yield
    finally:
        del vars(module)["forward"]
        if own is not None:
            module.forward = own
        if is_routed:
            block.__class__ = block_class


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Without dropout, and afterwards in the modes that its modules had."""
    modes = {name: module.training for name, module in model.named_modules()}
    model.eval()
    try:
        yield
    finally:
        for name, module in model.named_modules():
            module.training = modes.get(name, modes[""])


def pack_in_turn(
    model: Any, names: Sequence[str], pack: Pack, texts: Sequence[Tensor], count_one: Callable[[], Any]
) -> None:
    """Calls `pack` once for each name. Embedding tables, and layers that no text reaches, come last, without calls."""
    remaining = dict.fromkeys(names)

    def pack_one(name: str, calls: Calls | None) -> None:
        pack(name, calls)
        del remaining[name]
        count_one()

    if texts:
        layers = [name for name in names if not isinstance(model.get_submodule(name), torch.nn.Embedding)]
        _calibrate(model, texts, layers, pack_one)
    for name in list(remaining):
        pack_one(name, None)


def _calibrate(model: Any, texts: Sequence[Tensor], names: Collection[str], pack: Pack) -> None:
    tokens = max(_BATCH_TOKENS, sum(map(len, texts)) // _MOST_BATCHES)
    head = next((name for name, module in model.named_modules() if module is lm_head(model)), None)
    waiting = set(names)
    stops = {name: ExitStack() for name in dict.fromkeys(filter(None, (*names, head)))}
    with ExitStack() as stack, evaluating(model), torch.inference_mode(False), torch.no_grad():
        for name, stop in stops.items():
            stack.enter_context(stop).enter_context(_stopping(model, name))
        passes = [_Pass(model, batch) for batch in into_batches(texts, tokens)]
        for each in passes:
            stack.callback(each.end)
            each.advance()
        while waiting and (name := next((each.call.name for each in passes if each.call), None)):
            if name in waiting:
                waiting.remove(name)
                stops[name].close()
                pack(name, _calls_of(passes, name))
            for each in passes:
                if each.call is None or each.call.name != name:
                    continue
                if name == head or not waiting:  # nothing needs the logits
                    each.end()
                else:
                    each.advance(model.get_submodule(name)(*each.call.arguments))


def _calls_of(passes: Sequence[_Pass], name: str) -> Calls:
    arrived = [(each.batch, each.call) for each in passes if each.call and each.call.name == name]
    calls = [tuple(map(batch.without_padding, call.arguments)) for batch, call in arrived]
    if not all(x.isfinite().all() for x, *_ in calls):
        warnings.warn(
            "calibration: some tokens have activations that are not finite, and are left out. If the model is in "
            "float16, use bfloat16",
            stacklevel=1,
        )
    return calls
