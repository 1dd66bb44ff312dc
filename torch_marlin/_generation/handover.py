"""Takes a call of transformers' `generate` over, whole, where the engine gives what transformers' own loop would.

transformers has read and checked the arguments by then, and made its processors and stopping criteria. The engine calls
those, and draws as transformers does, so the same seed gives the same tokens. With a drafter it draws by itself, from
the same distribution.
"""

from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._engine.request import Request
from .._engine.sizing import CacheTooSmall
from .._hf.drafter import checked_drafter, describe_drafter
from .._hf.drafter.pairing import DrafterStore, Pairing
from .._hf.drafter.stored import StoredDrafter
from .._hf.experts import require_transformers
from .._hf.families.parts import Unfit
from .._hf.fingerprint import Fingerprint
from .._hf.images import embed_prompts
from .._hf.rotation import Rotation, fixed_rope_length
from .._hf.trial import Fused
from .._hf.vocabulary import table_like
from .._hf.wrappers import is_from_transformers, lm_head
from .fused import fusing, run_fused
from .head_start import run_with_head_start
from .job import Job
from .kept import SeveralDevices, Use, kept_for, using
from .outputs import Columns, new_tokens
from .processors import Processing, is_known, sampling_of

_LOOP_METHODS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation", "_prefill")
_PLAIN_ARGUMENTS = (
    "attention_mask",
    "position_ids",
    "use_cache",
    "logits_to_keep",
    "cache",
    "past_key_values",
    "tokenizer",
)
_IMAGE_ARGUMENTS = (
    "pixel_values",
    "image_grid",
    "video_grid",
    "mm_encoder_outputs",
    "mm_token_type_ids",
    "num_local_patches",
)
_ASKS_FOR_MORE = ("return_dict_in_generate", "disable_compile", "compile_config", "is_assistant")
_MAX_KEPT_BYTES = 1 << 30  # whoever calls transformers' method does not expect a cache to stay


def _draw(ids: Tensor, scores: Tensor) -> Tensor:
    """As a last processor, it leaves only the token that transformers would draw."""
    drawn = torch.multinomial(scores.softmax(-1), num_samples=1)
    return torch.full_like(scores, -torch.inf).scatter_(1, drawn, 0.0)


def _acts_in_training(found: Fingerprint) -> bool:
    """transformers leaves a model in training mode, where dropout and a router's noise act."""
    for module in found.training:
        if isinstance(module, torch.nn.Dropout) and module.p:
            return True
        numbers = (name for name, value in vars(module).items() if isinstance(value, float) and value)
        if any(word in name for name in numbers for word in ("drop", "jitter", "noise")):
            return True
    return False


def _is_plain_call(
    model: Any, processors: Any, criteria: Any, config: Any, streamer: Any, arguments: dict[str, Any]
) -> bool:
    if any(getattr(config, name, None) for name in _ASKS_FOR_MORE) or model.config.is_encoder_decoder:
        return False
    cache = arguments.get("cache", arguments.get("past_key_values"))
    if config.cache_implementation not in (None, "dynamic", "static") or getattr(cache, "_is_user_defined", False):
        return False
    given = (name for name, value in arguments.items() if value is not None)
    if not all(name in _PLAIN_ARGUMENTS or name.startswith(_IMAGE_ARGUMENTS) for name in given):
        return False
    fixed = fixed_rope_length(model.config.get_text_config())
    if criteria.max_length is None or (fixed is not None and criteria.max_length - 1 > fixed):
        return False
    code = (*criteria, *(getattr(model, name) for name in _LOOP_METHODS), *([] if streamer is None else [streamer]))
    return all(map(is_from_transformers, code)) and all(map(is_known, processors))


class _Stopping:
    """Shows each column to the stopping criteria and to the streamer."""

    def __init__(self, requests: Sequence[Request], pad: int, criteria: Sequence[Any], streamer: Any) -> None:
        self._requests = requests
        self._pad = pad
        self._criteria = criteria
        self._streamer = streamer
        self._ids = torch.stack([request.given for request in requests])
        self._is_stopped = torch.zeros(len(requests), dtype=torch.bool, device="cpu")
        self._count = 0

    def __call__(self, columns: Tensor) -> Sequence[Request]:
        ended = []
        for column in columns.T:
            if all(request.is_finished and request.new_count <= self._count for request in self._requests):
                break
            column = column.masked_fill(self._is_stopped, self._pad)
            self._count += 1
            if self._criteria:
                self._ids = torch.cat((self._ids, column[:, None]), 1)
            for criterion in self._criteria:
                self._is_stopped |= criterion(self._ids, None)
            for request, is_stopped in zip(self._requests, self._is_stopped.tolist(), strict=True):
                if is_stopped:
                    del request.tokens[request.prompt_length + self._count :]
                    if not request.is_finished:
                        request.is_finished = True
                        ended.append(request)
            if self._streamer is not None:
                self._streamer.put(column)
        return ended


def asked_drafter(config: Any, assistant_model: Any, assistant_tokenizer: Any) -> Any:
    """What transformers would draft with, in its order. None if the engine has no such drafter."""
    others = ("assistant_early_exit", "speculation_type", "assistant_ensemble_weight")
    if assistant_tokenizer is not None or any(getattr(config, name, None) is not None for name in others):
        return None
    if config.prompt_lookup_num_tokens is not None:
        return "lookup"
    return "mtp" if config.use_mtp else assistant_model


def _takes(job: Job, fused: Fused, store: DrafterStore) -> bool:
    """transformers may run a drafter that we refuse, unless it is of our own classes."""
    try:
        job.drafter = checked_drafter(job.drafter, job.model, job.valid_vocab, None)
        describe_drafter(job.drafter, Pairing(job.model, fused, store))
    except ValueError:
        if isinstance(job.drafter, StoredDrafter):
            raise
        return False
    return True


def hand_over(
    model: Any,
    input_ids: Tensor,
    processors: Any,
    criteria: Any,
    config: Any,
    streamer: Any,
    arguments: dict[str, Any],
    drafter: Any = None,
) -> Tensor | None:
    """The result of transformers' loop for these arguments. None, before any token, leaves the call to that."""
    if not _is_plain_call(model, processors, criteria, config, streamer, arguments) or not input_ids.numel():
        return None
    ids = input_ids.cpu().long()
    mask = torch.ones_like(ids) if arguments.get("attention_mask") is None else arguments["attention_mask"].cpu()
    if (
        mask.shape != ids.shape
        or not (mask[:, -1] == 1).all()
        or not torch.equal(mask, mask.cummax(1).values.clamp(0, 1))
    ):
        return None
    table = table_like(model)
    if ids.min() < 0 or ids.max() >= len(table) or table.device.type not in ("cpu", "cuda"):
        return None
    images = {
        name: value for name, value in arguments.items() if name.startswith(_IMAGE_ARGUMENTS) and value is not None
    }
    has_images = any(
        name.startswith("pixel_values") or (name == "mm_encoder_outputs" and images[name]) for name in images
    )
    positions = arguments.get("position_ids")
    if positions is not None and not has_images and not ((positions.cpu() == mask.cumsum(1) - 1) | (mask == 0)).all():
        return None

    transformers = require_transformers()
    ends = [each for each in criteria if type(each) is transformers.EosTokenCriteria]
    others = [each for each in criteria if each not in ends and type(each) is not transformers.MaxLengthCriteria]
    if others and not ends and len(ids) > 1:  # transformers would go on with the rows that have stopped
        return None
    stop_tokens = frozenset(token for each in ends for token in each.eos_token_id.flatten().tolist())
    if config._pad_token_tensor is None and ends:
        return None
    pad = int(config._pad_token_tensor) if ends else 0
    count = min(each.max_length for each in criteria if type(each) is transformers.MaxLengthCriteria) - ids.shape[1]
    if count < 1:
        return None
    requests = [
        Request(index, array("q", row[-length:].tolist()), row, count, stop_tokens=stop_tokens)
        for index, (row, length) in enumerate(zip(ids, mask.long().sum(1).tolist(), strict=True))
    ]
    job = Job(model, None, requests, lm_head(model).out_features)
    is_asked = drafter is not None
    drafter = drafter if is_asked else kept_for(model).default_drafter
    if drafter is not None and (sampling := sampling_of(processors, config.do_sample, bool(mask.all()))) is not None:
        seed = int(torch.randint(1 << 62, (), device="cpu")) if config.do_sample else 0
        for request in requests:
            request.sampling = sampling
            request.seed = f"{seed} {request.index}"
        job.drafter = drafter
    elif is_asked:
        return None
    elif shared := [*processors, *([_draw] if config.do_sample else [])]:
        job.processing = Processing(requests, pad, shared)
    if others or streamer is not None:
        job.observer = Columns(requests, pad, _Stopping(requests, pad, others, streamer))

    def run(use: Use) -> bool:
        if not (has_images or is_asked) and run_with_head_start(job, use, _acts_in_training):
            return True
        kept, prints = use.kept, use.prints
        fused = fusing(model, job.drafter, kept, prints)
        if isinstance(fused, str) or _acts_in_training(prints[0]):
            return False
        if is_asked and not _takes(job, fused, kept.store_for(drafter, prints)):
            return False
        if has_images:
            given = images if positions is None else images | {"position_ids": positions}
            embedded = embed_prompts(model, Rotation(model, fused.rotations), ids, mask, given)
            for request, inputs in zip(requests, embedded, strict=True):
                request.inputs = inputs
        run_fused(job, fused, kept, prints)
        return True

    try:
        with using(model, job.drafter_module) as use:
            if not run(use):
                return None
            if use.kept.workspace is not None and use.kept.workspace[0].cache_bytes > _MAX_KEPT_BYTES:
                use.kept.free()
    except (CacheTooSmall, Unfit, SeveralDevices):
        return None
    if streamer is not None:
        streamer.end()
    return torch.cat((ids, new_tokens(requests, pad)), 1).to(input_ids.device)
