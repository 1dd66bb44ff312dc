"""A program written against a release keeps working, and what that release saved still opens."""

import json
import pickle
from pathlib import Path

import pytest
import torch
from reference import SCHEMES, assert_right, error, random_weight
from released import MODELS, TRANSFORMERS, all_modules, interface
from safetensors import safe_open
from safetensors.torch import load_file

import torch_marlin as tm
from torch_marlin._weights.layout import parse_layout

RELEASED = Path(__file__).parent / "data" / "released"


def test_signatures_only_gain_optional_arguments():
    now = interface()["names"]
    for name, before in json.loads((RELEASED / "interface.json").read_text())["names"].items():
        if before is None:
            assert name in now
            continue
        positional = [each[:2] for each in before if each[1] == "POSITIONAL_OR_KEYWORD"]
        assert [each[:2] for each in now[name][: len(positional)]] == positional, name
        defaults = {key: default for key, _, default in now[name]}
        assert all(defaults[key] == default or "_empty" in default for key, _, default in before), name
        added = [each for each in now[name] if each[0] not in {old[0] for old in before} and "VAR" not in each[1]]
        assert all("_empty" not in default for _, _, default in added), name


def test_schemas_are_backward_compatible():
    for name, text in json.loads((RELEASED / "interface.json").read_text())["schemas"].items():
        now = getattr(torch.ops.marlin, name).default._schema
        assert now.is_backward_compatible_with(torch._C.parse_schema(text)), name


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_state_dict_and_packed_bytes(device, scheme):
    tensors = load_file(RELEASED / "state_dicts.safetensors", device)
    own = {key.removeprefix(f"{scheme}/"): tensor for key, tensor in tensors.items() if key.startswith(f"{scheme}/")}
    state = {key.removeprefix("state/"): tensor for key, tensor in own.items() if key.startswith("state/")}
    layer = tm.nn.Linear(random_weight((8, 256), scheme, device)[0], torch.zeros(8, device=device))
    layer.load_state_dict(state)
    torch.testing.assert_close(layer.state_dict(), state, rtol=0, atol=0, check_device=False)
    x = tensors["x"] if device == "cpu" else tensors["x"].half()
    assert_right(layer(x), own["y"])

    # As an exported program holds them: packed bytes, beside a layout that names no tiling.
    layout = safe_open(RELEASED / "state_dicts.safetensors", "pt").metadata()[str(scheme)]
    packed = torch.zeros(1, parse_layout(layout).expert_bytes, dtype=torch.uint8, device=device)
    packed[0, own["packed/at"]] = own["packed/bytes"]
    assert torch.equal(torch.ops.marlin.marlin_gemm(x, packed, layout, state["bias"]), layer(x))
    with pytest.raises(ValueError, match="layout: this release reads weights in tiling 1"):
        torch.ops.marlin.marlin_gemm(x, packed, f"{layout} t2")


def test_pickle():
    saved = torch.load(RELEASED / "modules.pickle", weights_only=False)
    (fresh := all_modules()).load_state_dict(saved["state"])
    for modules in (saved["modules"], fresh):
        assert error(modules["moe"](saved["x"]), saved["y"]) < 1e-5
        torch.testing.assert_close(modules.state_dict(), saved["state"], rtol=0, atol=0)
        assert repr(modules) == repr(fresh)


@pytest.mark.parametrize("family", MODELS)
def test_saved_folder(device, family):
    expected = load_file(RELEASED / family / "expected.safetensors", device)
    model = tm.from_pretrained(RELEASED / family, device, progress=False)
    assert any(isinstance(module, tm.nn.Experts) for module in model.modules())
    assert error(model(expected["input_ids"]).logits, expected["logits"]) < (1e-5 if device == "cpu" else 0.03)


@pytest.mark.filterwarnings("ignore:transformers alone")
@pytest.mark.parametrize("name", ["quantized", "loaded"])
def test_whole_model_pickle(name, tmp_path):
    """transformers' own modules run only under the release that pickled them. Under another, the model still saves."""
    own = RELEASED / f"models-{TRANSFORMERS}.pickle"
    saved = torch.load(own if own.exists() else RELEASED / "models-5.17.pickle", weights_only=False)
    model = saved["models"][name]
    model.save_pretrained(tmp_path, progress=False)
    runnable = [model, pickle.loads(pickle.dumps(model))] if own.exists() else []
    for each in (tm.from_pretrained(tmp_path, progress=False), *runnable):
        assert any(isinstance(module, tm.nn.Experts) for module in each.modules())
        assert error(each(saved["input_ids"]).logits, saved["logits"][name]) < 1e-5
