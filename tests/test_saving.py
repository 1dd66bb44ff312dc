"""Saving touches only the model's own files, and writes what other tools read."""

import copy
import json
import os
import pickle
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest
import torch
import transformers
from families import logits, tiny_family
from reference import error
from safetensors.torch import load_file
from test_checkpoints import DATA, assert_same_bits, load

import torch_marlin as tm
from torch_marlin._checkpoints.files import Tensors
from torch_marlin._hf.export import Export
from torch_marlin.integrations.transformers import enable


@pytest.fixture(scope="module")
def model():
    return load(DATA / "qwen3moe-gptq-int4")


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_other_files_and_folders_stay_in_place(model, tmp_path, monkeypatch):
    (logs := tmp_path / "out" / "logs").mkdir(parents=True)
    (logs / "model.safetensors").write_text("the user's")
    monkeypatch.chdir(logs.parent)
    before, sync, written = [path.stat().st_ino for path in (logs, logs.parent)], os.fsync, []

    def logging_meanwhile(descriptor):
        written.append(logs.parent / f"{len(written)}.log")
        written[-1].touch()
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", logging_meanwhile)
    for size in ("50KB", "1GB"):
        model.save_pretrained(save_directory=".", max_shard_size=size, state_dict=None, progress=False)
    assert [path.stat().st_ino for path in (logs, logs.parent)] == before and (logs / "model.safetensors").exists()
    own = {"config.json", "generation_config.json", "model.safetensors", "logs"}
    assert written and {path.name for path in logs.parent.iterdir()} == own | {path.name for path in written}


@pytest.mark.filterwarnings("ignore:transformers alone")
def test_killed_at_every_step(model, tmp_path, monkeypatch):
    class Killed(BaseException):
        pass

    def dying(function):
        def call(*args, **kwargs):
            steps_left[0] -= 1
            if steps_left[0] < 0:
                raise Killed
            return function(*args, **kwargs)

        return call

    new, seen = load(DATA / "qwen3moe-ct-w4a16-actorder"), []
    for steps in range(100):
        model.save_pretrained(tmp_path, max_shard_size="300KB", progress=False)  # which tidies up
        assert not list(tmp_path.glob(".*"))
        steps_left = [steps]
        with monkeypatch.context() as patch:
            for name in ("rename", "replace", "unlink", "rmdir"):
                patch.setattr(os, name, dying(getattr(os, name)))
            try:
                new.save_pretrained(tmp_path, max_shard_size="300KB", progress=False)
                break
            except Killed:
                pass
        found = load(tmp_path)
        seen.append(torch.equal(logits(found), logits(new)))
        assert_same_bits(found, new if seen[-1] else model)
        if (tmp_path / "config.json").exists():  # what a loader sees that knows nothing of our drafts
            is_new = "desc_act" in (tmp_path / "config.json").read_text()
            stored = [key for path in tmp_path.glob("*.safetensors") for key in load_file(path)]
            assert (
                any(key.endswith("qweight") for key in stored)
                == is_new
                != any(key.endswith("_packed") for key in stored)
            )
    assert seen == sorted(seen) and not seen[0] and seen[-1]


def test_read_only_target_and_read_only_parent(model, tmp_path):
    (folder := tmp_path / "parent" / "out").mkdir(parents=True)
    folder.parent.chmod(0o555)
    model.save_pretrained(folder, progress=False)
    before = contents(folder)
    for path in (folder / "model.safetensors", folder):
        path.chmod(0o555)
        with pytest.raises(PermissionError, match=f"read-only {path}"):
            model.save_pretrained(folder, progress=False)
    assert contents(folder) == before


@pytest.mark.parametrize("name", ["config.json", "quant_config.json", "model.safetensors"])
def test_the_user_s_own_files_are_not_taken_for_a_model_s(model, tmp_path, name):
    (tmp_path / name).write_text('{"mine": 1}')
    with pytest.raises(FileExistsError, match=name):
        model.save_pretrained(tmp_path, progress=False)
    assert contents(tmp_path) == {Path(name): b'{"mine": 1}'}


def test_an_adapter_is_saved_as_transformers_does(tmp_path):
    peft = pytest.importorskip("peft")
    model = tm.quantize_model(tiny_family("qwen3_moe"), progress=False)
    model.save_pretrained(tmp_path, progress=False)
    weights = (tmp_path / "model.safetensors").read_bytes()
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path)
    assert (tmp_path / "model.safetensors").read_bytes() == weights
    assert all("lora" in key for key in load_file(tmp_path / "adapter_model.safetensors"))
    assert error(logits(load(tmp_path)), logits(model)) < 1e-5


def test_a_model_of_which_a_part_was_quantized(tmp_path):
    model = tiny_family("qwen3_moe")
    tm.quantize_model(model.model, progress=False)
    model.save_pretrained(tmp_path, progress=False)
    assert_same_bits(model, load(tmp_path))


def test_after_unpickling_in_another_process(tmp_path):
    model = tm.quantize_model(tiny_family("mixtral"), progress=False)
    code = "import pickle, sys; pickle.load(sys.stdin.buffer).save_pretrained(sys.argv[1])"
    subprocess.run([sys.executable, "-c", code, tmp_path], input=pickle.dumps(model), cwd=DATA.parents[2], check=True)
    assert_same_bits(model, load(tmp_path))


def test_arguments_of_transformers(model, tmp_path):
    model.save_pretrained(tmp_path / "none", is_main_process=False)
    assert not (tmp_path / "none").exists()
    state = model.state_dict() | {"model.norm.weight": torch.full_like(model.model.norm.weight, 3)}
    model.save_pretrained(tmp_path, state_dict=state, variant="three", max_shard_size="300KB", progress=False)
    model.save_pretrained(tmp_path, progress=False)
    assert tm.from_pretrained(tmp_path, variant="three", progress=False).model.norm.weight.eq(3).all()
    assert_same_bits(model, load(tmp_path))


def test_pushing(model, tmp_path, monkeypatch):
    pushed = []
    monkeypatch.setattr("huggingface_hub.HfApi.create_repo", lambda _, name, **kw: type("Url", (), {"repo_id": name}))
    monkeypatch.setattr(
        "transformers.utils.hub.create_and_tag_model_card", lambda *a, **kw: type("Card", (), {"save": str})
    )
    monkeypatch.setattr(type(model), "_upload_modified_files", lambda _, folder, *a, **kw: pushed.append(load(folder)))
    monkeypatch.setattr(
        "huggingface_hub.HfApi.upload_folder", lambda _, folder_path, **kw: pushed.append(load(folder_path))
    )
    monkeypatch.setattr(
        "transformers.utils.hub.create_repo", lambda name, **kw: type("Url", (), {"repo_id": name}), raising=False
    )
    model.push_to_hub("someone/model")
    model.save_pretrained(tmp_path, push_to_hub=True, repo_id="someone/model")
    assert len(pushed) == 2
    for each in pushed:
        assert_same_bits(model, each)


@pytest.mark.parametrize(("family", "format"), [("granitemoe", "int4"), ("gpt_oss", "int4"), ("mixtral", "nvfp4")])
def test_transformers_raises_where_it_would_be_wrong(family, format, tmp_path):
    model = tm.quantize_model(tiny_family(family), format, progress=False)
    with pytest.warns(UserWarning, match=f"cannot load this {family} checkpoint"):
        model.save_pretrained(tmp_path, progress=False)
    with pytest.raises(ValueError, match="use torch_marlin.from_pretrained"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    with enable():
        assert_same_bits(model, transformers.AutoModelForCausalLM.from_pretrained(tmp_path))


def test_gpt_oss_is_saved_as_it_is_published(tmp_path):
    load(DATA / "gptoss-mxfp4").save_pretrained(tmp_path, progress=False)
    published, saved = (load_file(folder / "model.safetensors") for folder in (DATA / "gptoss-mxfp4", tmp_path))
    assert saved.keys() == published.keys() and all(
        torch.equal(saved[key].float(), each.float()) for key, each in published.items()
    )


@pytest.mark.parametrize(("group_size", "strategy"), [(128, "group"), (-1, "token")])
def test_fp8_declares_its_activations(group_size, strategy, tmp_path):
    tm.quantize_model(tiny_family("mixtral"), "fp8", group_size, progress=False).save_pretrained(tmp_path)
    group = json.loads((tmp_path / "config.json").read_text())["quantization_config"]["config_groups"]["group_0"]
    assert group["input_activations"].items() >= {"dynamic": True, "type": "float", "strategy": strategy}.items()


def test_activation_order_is_saved_as_its_gptq_writer_did(tmp_path):
    with pytest.warns(UserWarning, match="GPTQ"):
        load(DATA / "mixtral-gptq-int4-actorder").save_pretrained(tmp_path, progress=False)
    theirs, ours = (
        load_file(folder / "model.safetensors") for folder in (DATA / "mixtral-gptq-int4-actorder", tmp_path)
    )
    for suffix in ("qweight", "qzeros", "scales", "g_idx"):
        written = ours[f"model.layers.0.block_sparse_moe.experts.1.w2.{suffix}"]
        assert torch.equal(written, theirs[f"model.layers.0.mlp.experts.1.down_proj.{suffix}"])


def two_models():
    """Of the same shapes, so that a mixture of them would load."""
    first = tiny_family("qwen3_moe")
    second = copy.deepcopy(first)
    for parameter in second.parameters():
        parameter.data += torch.randn_like(parameter) / 50
    return [tm.quantize_model(each, progress=False) for each in (first, second)]


def test_a_save_during_a_load(tmp_path, monkeypatch):
    old, new = two_models()
    in_files, waiting = Tensors.in_files, []

    def open_and_then_save(*args):
        tensors = in_files(*args)
        if waiting:
            waiting.pop().save_pretrained(tmp_path, progress=False)
        return tensors

    monkeypatch.setattr(Tensors, "in_files", open_and_then_save)
    old.save_pretrained(tmp_path, progress=False)
    waiting.append(new)
    assert_same_bits(load(tmp_path), new)
    waiting.append(old)
    with enable(), pytest.raises(RuntimeError, match="must stay as it is while it is read"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def test_a_second_saver_waits(tmp_path, monkeypatch):
    first, second = two_models()
    settings, writing, go_on = Export.settings, threading.Event(), threading.Event()

    def pause_the_first(export):
        if not writing.is_set():
            writing.set()
            go_on.wait(60)
        return settings(export)

    monkeypatch.setattr(Export, "settings", pause_the_first)
    with ThreadPoolExecutor(2) as threads:
        saves = [threads.submit(first.save_pretrained, tmp_path, max_shard_size="200KB", progress=False)]
        writing.wait(60)
        saves.append(threads.submit(second.save_pretrained, tmp_path, progress=False))
        finished, _ = wait(saves, timeout=1)
        go_on.set()
    assert not finished and [save.result() for save in saves] == [None, None]
    assert_same_bits(load(tmp_path), second)
    assert {path.name for path in tmp_path.iterdir()} == {"config.json", "generation_config.json", "model.safetensors"}


@pytest.mark.parametrize("killed_in", ["unlink", "replace"])
def test_a_killed_save_does_not_shadow_one_by_transformers(model, tmp_path, monkeypatch, killed_in):
    def killed(*args, **kwargs):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, killed_in, killed)
        model.save_pretrained(tmp_path, progress=False)
    assert_same_bits(load(tmp_path), model)
    (later := tiny_family("mixtral")).save_pretrained(tmp_path)
    assert_same_bits(load(tmp_path), later)
    with pytest.raises(FileExistsError):  # it tidies up first
        model.save_pretrained(tmp_path, variant="other", progress=False)
    assert_same_bits(load(tmp_path), later)


def test_the_method_saves_on_rank_zero_only(model, tmp_path, monkeypatch):
    monkeypatch.setattr("torch.distributed.is_initialized", lambda: True)
    for rank in (1, 0):
        monkeypatch.setattr("torch.distributed.get_rank", lambda rank=rank: rank)
        model.save_pretrained(tmp_path / "method", progress=False)
        tm.save_pretrained(model, tmp_path / str(rank), progress=False)
        assert (tmp_path / "method").exists() == (rank == 0) and (tmp_path / str(rank) / "config.json").exists()


def test_a_variant_cannot_take_the_main_model_s_config(model, tmp_path):
    shutil.copytree(DATA / "qwen3moe-gptq-int4", tmp_path, dirs_exist_ok=True)
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="model.safetensors shares config.json"):
        model.save_pretrained(tmp_path, variant="mine", progress=False)
    assert contents(tmp_path) == before


def test_the_activation_format_is_kept(tmp_path):
    def formats(model):
        return [layer.mlp.experts.activation_format for layer in model.model.layers]

    model = tm.quantize_model(tiny_family("qwen3_moe"), "fp8", activation_format="fp8", progress=False)
    for want in (["fp8", "fp8"], [None, "fp8"]):
        model.model.layers[0].mlp.experts.activation_format = want[0]
        model.save_pretrained(tmp_path, progress=False)
        again = load(tmp_path)
        assert formats(again) == want and torch.equal(logits(again), logits(model))
    assert formats(tm.from_pretrained(tmp_path, torch_marlin=None, progress=False)) == [None, None]


@pytest.mark.filterwarnings("ignore:transformers alone")
def test_engines_are_told_what_they_need(tmp_path):
    def settings(family, format):
        model = tm.quantize_model(tiny_family(family), format, progress=False)
        model.save_pretrained(tmp_path, progress=False)
        assert_same_bits(model, load(tmp_path))
        return json.loads((tmp_path / "config.json").read_text())["quantization_config"]

    assert settings("gpt_oss", "int4")["quant_method"] == "torch_marlin:compressed-tensors"
    assert "SGLang" in settings("qwen3_moe", "mxfp4")["linear_fp8_config"]["activation_scheme"]
    assert "linear_fp8_config" not in settings("granitemoe", "mxfp4")
    assert "layers.0.self_attn.q_proj" in settings("mixtral", "int4")["ignore"]


def test_no_class_of_transformers_changes():
    model = tiny_family("llama4_text")
    classes = {type(module) for module in model.modules()}
    tm.quantize_model(model, progress=False)
    assert not any("has_gate" in vars(kind) for kind in classes)
    assert transformers.PreTrainedModel.save_pretrained.__code__.co_filename == transformers.modeling_utils.__file__


@pytest.mark.parametrize("depth", ["child", "grandchild"])
def test_a_model_that_is_put_together_around_a_packed_one(depth, tmp_path):
    class Wrapper(transformers.Qwen3MoePreTrainedModel):
        def __init__(self, config):
            super().__init__(config)
            self.holder = torch.nn.Module()
            self.post_init()

    packed = tm.quantize_model(tiny_family("qwen3_moe").model, progress=False)
    larger = Wrapper(transformers.Qwen3MoeConfig())
    (larger if depth == "child" else larger.holder).model = packed
    larger.save_pretrained(tmp_path)
    assert any(name.endswith("experts.0.up_proj.weight_packed") for name in load_file(tmp_path / "model.safetensors"))


def test_copies_and_subclasses_keep_our_methods(tmp_path):
    class Own(transformers.MixtralForCausalLM):
        def save_pretrained(self, folder):
            super().save_pretrained(folder / "inner", progress=False)

    model = tm.quantize_model(Own(tiny_family("mixtral").config).eval(), progress=False)
    copy.deepcopy(model).save_pretrained(tmp_path)
    assert_same_bits(model, load(tmp_path / "inner"))
    want = logits(model)
    assert error(logits(model.dequantize()), want) < 1e-4 and type(model) is Own


def test_a_state_dict_with_other_packed_weights(model, tmp_path):
    state = copy.deepcopy(model.state_dict())
    state["model.layers.0.mlp.experts.down.scales"] *= 2
    with pytest.raises(ValueError, match="state_dict: must hold the model's own packed weights, got another .*scales"):
        model.save_pretrained(tmp_path, state_dict=state, progress=False)
    assert not contents(tmp_path)


@pytest.mark.parametrize("name", ["gptoss-mxfp4", "qwen3moe-fp8-block", "qwen3moe-ct-nvfp4", "qwen3moe-ct-mxfp8"])
def test_the_models_own_state_dict(name, tmp_path):
    model = load(DATA / name)
    tm.save_pretrained(model, tmp_path, state_dict=model.state_dict(), progress=False)
    assert_same_bits(model, load(tmp_path))
