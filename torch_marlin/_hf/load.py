"""`from_pretrained`."""

import json
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .._checkpoints.files import Tensors
from .._checkpoints.folder import ADAPTER_FILE, CONFIG_FILE, Folder, find_folder, single_file
from .._checkpoints.gguf.paths import find_parts, is_gguf
from .._checkpoints.readers import choose_reader
from .._checkpoints.settings import take_settings
from .._offload import check_budget, require_cuda
from .._parallel import Share, check_parallel
from ..meta.checks import activation_dtypes
from .experts import require_transformers
from .quantize import pack_floats
from .recipe import Recipe
from .texts import TokenIds, read_texts

_HUB_OPTIONS = ("token", "cache_dir", "local_files_only", "force_download")


class _Request(NamedTuple):
    """The checked arguments of `from_pretrained`."""

    recipe: Recipe
    device: torch.device
    device_map: Any
    dtype: Any
    share: Share | None
    gpu_memory: float | None
    progress: bool
    calibration: TokenIds | None
    options: dict[str, Any]


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    *,
    format: str | None = None,
    group_size: int | None = None,
    symmetric: bool = True,
    linears: bool | str = False,
    embeddings: str | Mapping[str, Any] | None = None,
    calibration: TokenIds | None = None,
    ignore: Sequence[str] = (),
    overrides: Mapping[str, str | Mapping[str, Any]] | None = None,
    search_clipping: bool = False,
    activation_format: str | None = None,
    batch_invariant: bool = False,
    gpu_memory: float | None = None,
    mesh: Any = None,
    parallel: str = "expert",
    device_map: Any = None,
    attn_implementation: str | None = None,
    revision: str | None = None,
    subfolder: str = "",
    variant: str | None = None,
    gguf_file: str | None = None,
    progress: bool = True,
    **options: Any,
) -> Any:
    """Loads a checkpoint as an ordinary transformers model, of the class that saved it, whose weights stay packed.

    name_or_folder: a folder, or a name on the Hugging Face Hub; or a GGUF file, on the Hub as OWNER/REPOSITORY/FILE.
    device: torch's default device unless given. Modules are read and packed there one at a time.
    dtype: of the activations and the unquantized weights. By default, or with "auto", it is the checkpoint's,
        except that a CUDA device gets bfloat16 in place of float32.
    format, and the options up to batch_invariant: as in `quantize_model`. They apply to what is stored as floats,
        as FP8 or in more bits, which is quantized as it is read. `activation_format` is by default the saved one.
    gpu_memory: a budget in bytes, as in `offload_experts`, within which loading stays too. `device` is then "cuda"
        unless given.
    mesh, parallel: as in `shard`. A rank reads only its share of the experts' codes, except with "tensor" and
        activation order, which scatters that share.
    device_map: in place of `device`, as transformers takes it. It cannot offload; `gpu_memory` can.
    gguf_file: a GGUF file within that folder or repository.
    options: `token`, `cache_dir`, `local_files_only`, `force_download`, fields of the config to override, and
        whatever else transformers' `from_pretrained` takes.

    A missing, unused or misshapen tensor raises before any weight is read.
    """
    require_transformers()
    check_parallel(parallel)
    if device is not None and device_map is not None:
        raise ValueError(f"device_map: must be None when a device is given, got {device_map!r} and {device!r}")
    if "quantization_config" in options:
        raise TypeError("quantization_config: is for transformers' from_pretrained; here, give its fields by name")
    recipe = Recipe(
        format=format,
        group_size=group_size,
        symmetric=symmetric,
        linears=linears,
        embeddings=embeddings,
        ignore=ignore,
        overrides=overrides,
        search_clipping=search_clipping,
        activation_format=activation_format,
        batch_invariant=batch_invariant,
    )
    if calibration is not None:
        _check_calibration(recipe, device, gpu_memory, mesh)
    if gpu_memory is not None:
        check_budget(gpu_memory, device := torch.device("cuda" if device is None else device))
        if device_map is not None:
            raise ValueError(f"device_map: must be None when gpu_memory is given, got {device_map!r}")
    if device is not None and torch.device(device).type == "cuda":
        require_cuda(device)
    device = torch.empty(0, device=device).device
    dtype = options.pop("torch_dtype", dtype)
    dtype = None if dtype == "auto" else getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    if dtype is not None and dtype not in activation_dtypes(device):
        raise ValueError(f"dtype: must be one of {list(activation_dtypes(device))} on {device}, got {dtype!r}")
    share = None if mesh is None else Share.of(mesh, parallel)

    hub_options = {key: options.pop(key) for key in _HUB_OPTIONS if key in options}
    if attn_implementation is not None:
        options["attn_implementation"] = attn_implementation
    request = _Request(recipe, device, device_map, dtype, share, gpu_memory, progress, calibration, options)
    if gguf_file is not None:
        name_or_folder = os.path.join(name_or_folder, gguf_file)
    if gguf_file is not None or is_gguf(name_or_folder):
        if subfolder or variant:
            raise ValueError(f"subfolder and variant: must be left out for a GGUF file, got {subfolder or variant!r}")
        with _progress_bars(require_transformers(), progress):
            paths = find_parts(name_or_folder, revision=revision, **hub_options)
        model = _load_gguf(request, paths)
    else:
        with _progress_bars(require_transformers(), progress):
            folder = find_folder(name_or_folder, subfolder, variant, revision=revision, **hub_options)
        model = folder.read_whole(partial(_load, request))
    model.name_or_path = model.config.name_or_path = os.fspath(name_or_folder)
    return model


def _check_calibration(recipe: Recipe, device: torch.device | str | None, gpu_memory: float | None, mesh: Any) -> None:
    if not recipe.quantizes:
        raise ValueError("calibration: needs a format to quantize to, got none")
    if torch.empty(0, device=device).is_meta:
        raise ValueError("calibration: needs a device that holds weights, got 'meta'")
    for name, value in (("gpu_memory", gpu_memory), ("mesh", mesh)):
        if value is not None:
            raise ValueError(
                f"{name}: must be None with calibration, got {value!r}. Calibrate and save the model first, on the "
                "CPU if need be, and load that save"
            )


def _load_gguf(request: _Request, paths: list[Path]) -> Any:
    """transformers wants a folder, and gets one that has the config and no tensors."""
    from safetensors.torch import save_file

    from .gguf import read_gguf
    from .layer_options import CONFIG_KEY

    config, tensors = read_gguf(paths, packs_vocabulary=request.options.get(CONFIG_KEY, True) is not None)
    with tempfile.TemporaryDirectory() as name:
        Path(name, CONFIG_FILE).write_text(json.dumps(config))
        save_file({}, Path(name, single_file()), {"format": "pt"})
        return _load(request, Folder(Path(name)), tensors)


def _load(request: _Request, folder: Folder, tensors: Tensors | None = None) -> Any:
    from .config import model_class, read_config, read_generation_config
    from .quantizer import Located, MarlinConfig

    if CONFIG_FILE not in folder.files and ADAPTER_FILE in folder.files:
        base = folder.json(ADAPTER_FILE).get("base_model_name_or_path") or "its base model"
        raise ValueError(
            f"name_or_folder: must hold a model, got the adapter in {folder.path}. "
            f"Load {base} first, and give both to torch_marlin.load_adapter"
        )
    if CONFIG_FILE not in folder.files and (name := next(filter(is_gguf, sorted(folder.files)), None)):
        raise ValueError(f"name_or_folder: must name a GGUF file itself, such as {folder.path / name}, got its folder")
    recipe, device, device_map, dtype, share, gpu_memory, progress, calibration, options = request
    raw = folder.json(CONFIG_FILE)
    settings = take_settings(folder, raw)
    config, options = read_config(raw, folder.path / CONFIG_FILE, options)
    texts = [] if calibration is None else read_texts("calibration", calibration, config)
    stored_dtype = config.dtype or config.get_text_config().dtype
    dtype = dtype or (stored_dtype if stored_dtype in activation_dtypes(device) else torch.bfloat16)
    files = folder.weight_files()
    if device.type == "meta" and not files:
        choose_reader(Tensors.of({}), settings)
        with device:
            model = model_class(config)._from_config(config, dtype=dtype, **options).eval()
        return pack_floats(model, recipe, None, progress) if recipe.quantizes else model

    if device.type == "meta":
        options["use_kernels"] = False
    if tensors is None:
        tensors = Tensors.in_files(files, folder.path, folder.weight_map())
    place = device if device_map is None else None
    located = Located(tensors, files, settings, folder, place, share, progress, gpu_memory, texts)
    config.transformers_weights = files[0].relative_to(folder.path).as_posix()
    kind = model_class(config)
    if kind.can_generate():
        options.setdefault("generation_config", read_generation_config(kind, config, folder))
    # transformers takes another default device for a device map. The context slows every call, so only then.
    on_cpu = nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
    with torch.inference_mode(False), on_cpu, _progress_bars(require_transformers(), progress):
        model = kind.from_pretrained(
            folder.path,
            config=config,
            quantization_config=MarlinConfig._located(recipe, located),
            dtype=dtype,
            device_map=device_map,
            **options,
        )
    model.is_quantized = False  # or transformers refuses `half()` and `float()`, which leave packed weights alone
    return model


@contextmanager
def _progress_bars(transformers: Any, shown: bool) -> Iterator[None]:
    hides = not shown and transformers.logging.is_progress_bar_enabled()
    if hides:
        transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        if hides:
            transformers.logging.enable_progress_bar()
