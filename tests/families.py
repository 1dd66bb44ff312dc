"""Takes a tiny random model of every MoE family through each step.

python tests/families.py [FAMILY ...] prints the results. With --write it regenerates docs/families.md from them.
"""

import argparse
import copy
import os
import re
import tempfile
import warnings
from functools import cache, cached_property
from pathlib import Path

import torch
import transformers
from family_sizes import OWN, OWN_TOWERS, TEXT, TOWER
from reference import error

import torch_marlin as tm
from torch_marlin._hf.experts import is_experts
from torch_marlin._hf.own_code.static import static_obstacle
from torch_marlin._hf.save import NOT_FOR_TRANSFORMERS

PAGE = Path(__file__).parents[1] / "docs" / "families.md"
IDS = torch.arange(3, 27).view(2, 12)
HEADS = ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "TOKEN_CLASSIFICATION")
STEPS = {
    "quantize": "Quantizes",
    "quantize_while_loading": "While loading",
    "save": "Saves and loads",
    "transformers_reads": "transformers reads the save",
    "compile": "`fullgraph`",
    "generate": "`tm.generate`",
}
MOST_PARAMETERS = 30_000_000
EXPERTS_CLASS = re.compile(r"^class \w*(Experts|MoE|Moe\w*Block|SparseMLP)\w*\(nn\.Module", re.MULTILINE)


def _models_with(head):
    return getattr(transformers.models.auto.modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES")


@cache
def _defines_experts(model_type):
    name = transformers.models.auto.configuration_auto.model_type_to_module_name(model_type)
    sources = (Path(transformers.models.__file__).parent / name).glob("modeling_*.py")
    return any(EXPERTS_CLASS.search(source.read_text(encoding="utf-8")) for source in sources)


def _wraps_experts(model_type):
    """Whether its language model is by default another family's, with experts."""
    kind = transformers.CONFIG_MAPPING[model_type]
    text = kind().text_config if "text_config" in kind.sub_configs else None
    return text is not None and _defines_experts(text.model_type)


@cache
def find_families():
    """The installed transformers' model types that have experts and give logits for text."""
    with_head = {model_type for head in HEADS for model_type in _models_with(head)}
    wrappers = {*_models_with("IMAGE_TEXT_TO_TEXT"), *_models_with("SEQ_TO_SEQ_CAUSAL_LM")}
    return sorted(each for each in with_head if _defines_experts(each) or (each in wrappers and _wraps_experts(each)))


def _fields(kind, sizes):
    return {key: copy.deepcopy(value) for key, value in sizes.items() if key in kind.__dataclass_fields__}


def _tower(config):
    parts = {key: _tower(part) for key in config.sub_configs if (part := getattr(config, key, None))}
    return _fields(type(config), TOWER) | parts | ({"model_type": config.model_type} if config.model_type else {})


def _tiny_config(family, overrides):
    kind = transformers.CONFIG_MAPPING[family]
    if "text_config" not in kind.sub_configs:
        return kind(**_fields(kind, TEXT) | copy.deepcopy(OWN.get(family, {})) | overrides)
    text = type(kind().text_config)
    own = copy.deepcopy(OWN.get(family, OWN.get(text.model_type, {})))
    parts = {key: part for key, part in _tower(kind()).items() if key in kind.sub_configs}
    if family == "diffusion_gemma":
        parts["vision_config"] = _tower(transformers.Gemma4VisionConfig())
    for key, fields in OWN_TOWERS.get(family, {}).items():
        parts[key] = parts[key] | copy.deepcopy(fields) if key in parts else fields
    parts["text_config"] = _fields(text, TEXT) | own | overrides | {"model_type": text.model_type}
    return kind(**parts)


def tiny_family(family, **overrides):
    config = _tiny_config(family, overrides)
    heads = HEADS[1:] if "text_config" in config.sub_configs else HEADS
    kind = getattr(transformers, next(table[family] for table in map(_models_with, heads) if family in table))
    if family not in published():
        with torch.device("meta"):
            count = kind._from_config(copy.deepcopy(config)).num_parameters()
        assert count < MOST_PARAMETERS, f"{family} needs fields in tests/family_sizes.py: it has {count:,} parameters"
    torch.manual_seed(0)
    model = kind._from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("bias") or not parameter.any():
            parameter.data.normal_(std=0.05)
    return model.float().eval()


@torch.no_grad()
def logits(model, call=None):
    torch.manual_seed(0)
    return (model if call is None else call)(input_ids=IDS.to(model.device), use_cache=False).logits


@torch.no_grad()
def with_values_of(packed, floats):
    """A copy of the float model that holds the packed one's values."""
    floats = copy.deepcopy(floats)
    for name, layer in packed.named_modules():
        if isinstance(layer, tm.nn.Linear | tm.nn.Embedding):
            floats.get_submodule(name).weight.copy_(layer.weight.dequantize())
        elif isinstance(layer, tm.nn.Experts):
            theirs, (first, down) = floats.get_submodule(name), layer.dequantize()
            assert is_experts(theirs)  # which gives the flags to a module that lacks them
            if theirs.has_gate and not theirs.is_concatenated:
                first = torch.stack(first.chunk(2, 1), 2).flatten(1, 2)
            for key, values in (("gate_up_proj" if theirs.has_gate else "up_proj", first), ("down_proj", down)):
                getattr(theirs, key).copy_(values.mT if theirs.is_transposed else values)
    return floats


class Family:
    """Each step returns its cell of the table, or raises."""

    def __init__(self, name, folder, format="int4", group_size=32, **options):
        self.floats, self.folder = tiny_family(name), Path(folder)
        self.options = {"format": format, "group_size": group_size, "linears": True, "progress": False} | options

    @cached_property
    def model(self):
        tm.quantize_model(copy.deepcopy(self.floats), **self.options | {"linears": False})  # it must have experts
        return tm.quantize_model(copy.deepcopy(self.floats), **self.options)

    @cached_property
    def saved(self):
        """The model that lies in the folder `packed`: with float linear layers, if packed ones are refused."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                self.model.save_pretrained(self.folder / "packed", progress=False)
                return self.model
            except ValueError as refusal:
                if "hold it rearranged" not in str(refusal):
                    raise
            model = tm.quantize_model(copy.deepcopy(self.floats), **self.options | {"linears": False})
            model.save_pretrained(self.folder / "packed", progress=False)
            return model

    def quantize(self):
        assert error(logits(self.model), logits(with_values_of(self.model, self.floats))) < 1e-4
        return "yes"

    def quantize_while_loading(self):
        copy.deepcopy(self.floats).save_pretrained(self.folder / "floats")
        loaded = tm.from_pretrained(self.folder / "floats", **self.options)
        assert tm.summary(loaded) == tm.summary(self.model) and torch.equal(logits(loaded), logits(self.model))
        return "yes"

    def save(self):
        saved = self.saved
        loaded = tm.from_pretrained(self.folder / "packed", progress=False)
        assert type(loaded) is type(saved) and torch.equal(logits(loaded), logits(saved))
        return "yes" if saved is self.model else "without `linears`"

    def transformers_reads(self):
        saved = self.saved
        try:
            loaded, report = type(self.floats).from_pretrained(self.folder / "packed", output_loading_info=True)
        except ValueError as refusal:
            if NOT_FOR_TRANSFORMERS not in str(refusal):
                raise
            return "refuses"
        except RuntimeError as failure:
            if "the above report" not in str(failure):  # on tensors that it could not convert or fit
                raise
            return "raises"
        got = logits(torch.nn.Module.float(loaded))  # release 5.17 expands the experts to bfloat16
        # It rounds the weights to 16 bits, which can send a token or two to other experts.
        errors = torch.tensor([*map(error, got.flatten(0, 1), logits(saved).flatten(0, 1))])
        assert not report["missing_keys"] and errors.quantile(0.75) < 0.05
        return "yes"

    def compile(self):
        def run(model):
            torch.compiler.reset()
            return logits(model, torch.compile(model, fullgraph=True, backend="aot_eager"))

        try:
            got = run(self.model)
        except torch._dynamo.exc.TorchDynamoException:
            self.floats.set_experts_implementation("batched_mm")
            try:
                run(self.floats)
            except torch._dynamo.exc.TorchDynamoException:
                return "nor in floats"
            raise
        assert error(got, logits(self.model)) < 1e-4
        return "yes"

    def generate(self):
        if not self.model.can_generate() or "Diffusion" in type(self.model).__name__:
            return "no decoder"
        mask = torch.ones_like(IDS)
        mask[1, :3] = 0
        got, stats = tm.generate(self.model, IDS, 8, attention_mask=mask, stop_tokens=[], return_stats=True)
        options = {"attention_mask": mask, "max_new_tokens": 8, "do_sample": False, "eos_token_id": None}
        try:
            self.floats.generate(IDS, **options | {"max_new_tokens": 1})
        except AttributeError:  # with nothing of ours in it
            with torch.no_grad():
                assert torch.equal(self.model(got[:1, :-1], use_cache=False).logits[0, -8:].argmax(-1), got[0, -8:])
            return f"{stats.path}; transformers' fails"
        want = self.model.generate(IDS, **options, disable_compile=True)  # which keeps it in transformers' own loop
        assert torch.equal(got, want) and torch.equal(self.model.generate(IDS, **options), want)
        return "static on CUDA" if static_obstacle(self.model) == "its cache has an index" else stats.path


def sweep(name, steps=STEPS, **options):
    """The cells of a family's row, or the reason for which it is refused."""
    with tempfile.TemporaryDirectory() as folder:
        family = Family(name, folder, **options)
        try:
            family.model  # noqa: B018
        except ValueError as refusal:
            reason = " ".join(str(refusal).partition(": ")[2].partition(" (linears")[0].split())
            return reason[0].upper() + reason[1:]
        cells = []
        for step in steps:
            try:
                cells.append(getattr(family, step)())
            except Exception as failure:
                cells.append(f"FAILS ({type(failure).__name__}: {str(failure)[:150]})")
        return cells


def published():
    """What docs/families.md says of each family, as `sweep` gives it."""
    lines = [line for line in PAGE.read_text().splitlines() if not line.startswith("| `model_type`")]
    rows = (line.strip("| ").split(" | ") for line in lines if line.startswith("| `"))
    return {name.strip("`"): cells if len(cells) > 1 else cells[0] for name, *cells in rows}


def render(results):
    rows = [f"| `{name}` | {' | '.join(cells)} |" for name, cells in results.items() if isinstance(cells, list)]
    refused = [f"| `{name}` | {reason} |" for name, reason in results.items() if isinstance(reason, str)]
    return "\n".join(
        (
            "# Model families\n",
            "<!-- Generated by python tests/families.py --write. -->\n",
            f"A tiny random model of each MoE family of transformers {transformers.__version__}, on the CPU,",
            "with int4 experts and linear layers. Its logits must match those of a float model with the same values.",
            "The sweep finds them: each `model_type` that gives logits for text and has experts by default.",
            "[checkpoints.md](checkpoints.md#who-reads-a-save) explains the saves that transformers refuses by name.",
            "Where it raises, its own loading report lists packed layers that it cannot convert.",
            "The last column names [the path](generation.md#the-three-paths), whose tokens must be transformers'.",
            '"Static on CUDA" is the growing path on a CPU, and "no decoder" marks a model that does not generate '
            "token by token.",
            "Where transformers' own `generate` fails, the tokens are checked against its forward pass.\n",
            f"| `model_type` | {' | '.join(STEPS.values())} |\n|{'---|' * (1 + len(STEPS))}",
            *rows,
            "\nThese are refused. `linears=True` packs the linear layers of those outside the experts interface:\n",
            "| `model_type` | Reason |\n|---|---|",
            *refused,
            "",
        )
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*")
    parser.add_argument("--write", action="store_true")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    steps = os.environ.get("STEPS", ",".join(STEPS)).split(",")
    results = {}
    for name in args.families or find_families():
        results[name] = sweep(name, steps)
        print(f"{name:24} {results[name]}", flush=True)
    if args.write:
        PAGE.write_text(render(results))
