"""Writes tests/data/released. Run it with the release to be kept on PYTHONPATH: see the README there."""

import inspect
import json
import sys
from pathlib import Path

import torch
import transformers
from models import drafter_config, tiny_model
from reference import SCHEMES, Layer, random_weight
from safetensors.torch import save_file

import torch_marlin as tm

TRANSFORMERS = ".".join(transformers.__version__.split(".")[:2])
SMALL = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 32, "num_hidden_layers": 1}
ROUTED = {"moe_intermediate_size": 32, "first_k_dense_replace": 0}
MODELS = {
    "qwen3_moe": ("int4", {"symmetric": False, "linears": True}, {"moe_intermediate_size": 32, "head_dim": 16}),
    "mixtral": ("nvfp4", {}, {}),
    "gpt_oss": ("mxfp4", {}, {"head_dim": 16}),
    "granitemoe": ("mxfp8", {}, {}),
    "glm4_moe": ("fp8", {"linears": True}, ROUTED | {"head_dim": 16}),
}


def own_members(kind):
    """With those of its private bases."""
    bases = (base for base in kind.__mro__ if base is kind or base.__name__ == "StoredDrafter")
    return {key: member for base in bases for key, member in vars(base).items()}


def public_callables():
    for prefix, space in (("", tm), ("nn.", tm.nn), ("ops.", tm.ops)):
        for name in space.__all__:
            if callable(item := getattr(space, name)):
                yield prefix + name, item
                for key in own_members(item) if inspect.isclass(item) else ():
                    if not key.startswith("_"):
                        yield f"{prefix}{name}.{key}", getattr(item, key)


def interface():
    """Each public name's parameters as (name, kind, default), and each op's schema."""
    names = {
        name: [[p.name, p.kind.name, repr(p.default)] for p in inspect.signature(item).parameters.values()]
        if callable(item)
        else None
        for name, item in public_callables()
    }
    return {
        "names": names,
        "schemas": {op: str(getattr(torch.ops.marlin, op).default._schema) for op in tm.ops.__all__},
    }


def all_modules():
    layer = Layer("cpu", 2, 32, 32, bias=torch.float32, activation="swiglu_oai")
    router = tm.nn.Router(torch.randn(2, 32), 2, scoring="sigmoid", correction_bias=torch.randn(2))
    sizes = SMALL | {"mask_token_id": 31, "target_layer_ids": [0]}
    return torch.nn.ModuleDict(
        {
            "moe": tm.nn.MoE(router, layer.module, tm.nn.Linear.from_float(torch.randn(32, 32), group_size=32)),
            "quant": tm.nn.GroupQuant(32),
            "capture": tm.nn.AuxHiddenCapture([0], 32, 4),
            "dspark": tm.Drafter(drafter_config("dspark", **sizes)),
            "selector": tm.nn.CandidateSelector(8, 8, 4, 2),
        }
    )


def write(folder):
    torch.manual_seed(0)
    tensors, layouts, x = {}, {}, torch.randn(3, 256)
    for scheme in SCHEMES:
        layer = tm.nn.Linear(random_weight((8, 256), scheme)[0], torch.randn(8))
        tensors |= {f"{scheme}/state/{key}": tensor.contiguous() for key, tensor in layer.state_dict().items()}
        tensors |= {f"{scheme}/packed": layer.weight.packed, f"{scheme}/y": layer(x)}
        layouts[str(scheme)] = layer.weight.layout
    # Most of the packed bytes are the zeros that pad 8 rows to a slab.
    packed = {key: tensors.pop(key).to_sparse() for key in list(tensors) if key.endswith("/packed")}
    tensors |= {f"{key}/at": each.indices()[1].int() for key, each in packed.items()}
    tensors |= {f"{key}/bytes": each.values() for key, each in packed.items()}
    save_file(tensors | {"x": x}, folder / "state_dicts.safetensors", layouts)

    modules = all_modules()
    saved = {"modules": modules, "state": modules.state_dict(), "x": x[:, :32].clone(), "y": modules["moe"](x[:, :32])}
    torch.save(saved, folder / "modules.pickle")

    ids = torch.arange(1, 9)[None]
    for family, (format, options, sizes) in MODELS.items():
        experts = {key: 4 for key in ("num_experts", "num_local_experts", "n_routed_experts")}
        model = tiny_model(family, **SMALL | sizes | experts | {"num_experts_per_tok": 2, "n_group": 2})
        tm.quantize_model(model, format, 32 if format == "int4" else None, progress=False, **options)
        tm.save_pretrained(
            model, folder / family, max_shard_bytes=20_000 if family == "mixtral" else 1 << 30, progress=False
        )
        save_file({"input_ids": ids, "logits": model(ids).logits}, folder / family / "expected.safetensors")
    (folder / "interface.json").write_text(json.dumps(interface()).replace("]], ", "]],\n") + "\n")


def write_pickled_models(folder):
    """One quantized in memory, with joined projections and a fused router, and one that holds its quantizer."""
    torch.manual_seed(0)
    sizes = SMALL | {"moe_intermediate_size": 32, "head_dim": 8, "num_experts": 4, "num_experts_per_tok": 2}
    quantized = tm.quantize_model(tiny_model("qwen3_moe", **sizes), "int4", 32, linears=True, progress=False)
    models = {"quantized": quantized, "loaded": tm.from_pretrained(folder / "mixtral", progress=False)}
    ids = torch.arange(1, 9)[None]
    logits = {name: model(ids).logits for name, model in models.items()}
    torch.save({"models": models, "input_ids": ids, "logits": logits}, folder / f"models-{TRANSFORMERS}.pickle")


if __name__ == "__main__":
    with torch.no_grad():
        (write_pickled_models if "--models" in sys.argv else write)(Path(sys.argv[1]))
