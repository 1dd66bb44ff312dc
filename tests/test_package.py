"""The wheel, installed away from the checkout, and the examples."""

import ast
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import api_reference
import pytest
from safetensors.torch import load_file

ROOT = Path(__file__).parents[1]


def python(*args, path, cwd):
    result = subprocess.run(
        [sys.executable, *map(str, args)],
        env=os.environ | {"PYTHONPATH": str(path)},
        cwd=cwd,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_wheel_runs_the_main_job(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "data"))
    python("-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, source, path="", cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    shutil.rmtree(source)

    assert wheel.stat().st_size < 1_000_000
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["torch_marlin"]
    packaged, own = ({path.relative_to(top) for path in top.glob("csrc/**/*")} for top in (site / "torch_marlin", ROOT))
    assert packaged == own
    assert str(site) in python("-c", "import torch_marlin; print(torch_marlin.__file__)", path=site, cwd=tmp_path)
    demo = python(ROOT / "examples/generate.py", "--tiny", path=site, cwd=tmp_path)
    assert re.search(r"^32 tokens in .* on the fused path$", demo, re.MULTILINE)


@pytest.mark.parametrize("name", ["ops", "raw_ops", "compiled_model"])
def test_example_agrees_with_itself(name, tmp_path):
    output = python(ROOT / f"examples/{name}.py", path=ROOT, cwd=tmp_path)
    assert float(output.rpartition("relative difference:")[2]) < 0.03  # bfloat16 rounded at other places


@pytest.mark.parametrize(
    ("name", "output"),
    [("layer", "[2, 5, 512]"), ("fast_generation", "second call"), ("speculative_generation", "acceptance length 1.")],
)
def test_example_runs(name, output, tmp_path):
    assert output in python(ROOT / f"examples/{name}.py", path=ROOT, cwd=tmp_path)


def torchrun(example, *args, cwd, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    launcher = ("--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
    return python("-m", "torch.distributed.run", *launcher, ROOT / "examples" / example, *args, path=ROOT, cwd=cwd)


def test_finetuning_example_on_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    output = torchrun("finetune.py", "--tiny", "--steps=8", cwd=tmp_path, monkeypatch=monkeypatch)
    first, last = map(float, re.search(r"went from (\S+) to (\S+)", output).groups())
    saved = load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    assert last < first - 0.3 and all(tensor.any() for tensor in saved.values())
    assert sum("experts" in name for name in saved) == 2 * 4


def test_torchrun_example(tmp_path, monkeypatch):
    output = torchrun("parallel.py", "tensor", cwd=tmp_path, monkeypatch=monkeypatch)
    assert "intermediate=256" in output and float(output.rpartition("relative difference:")[2]) < 0.008


def test_snippets_in_the_docs(tmp_path, monkeypatch):
    (tmp_path / "tests").symlink_to(ROOT / "tests")
    monkeypatch.chdir(tmp_path)
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    snippets = [code for page in pages for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)]
    assert len(snippets) >= 5
    for code in snippets:
        exec(code, {})


def test_api_reference_is_current():
    assert api_reference.PAGE.read_text() == api_reference.render(), "run python tests/api_reference.py"


def test_layers_import_only_what_lies_below_them():
    """The decoder and the engine know nothing of transformers, and only `integrations` assigns to another library."""
    for path in (ROOT / "torch_marlin").rglob("*.py"):
        tree, part = ast.parse(path.read_text()), path.relative_to(ROOT / "torch_marlin").parts
        imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
        sources = {
            (getattr(node, "module", None) or name.name).partition(".")[0]: node
            for node in imports
            for name in node.names
        }
        if part[0] in ("nn", "ops", "_decoder", "_engine"):
            assert not sources.keys() & {"transformers", "peft", "_hf", "_peft", "_generation"}, path
        if part[0] != "integrations":
            theirs = {
                name.asname or name.name
                for source in ("transformers", "peft")
                if source in sources
                for name in sources[source].names
            }
            written = [
                node for node in ast.walk(tree) if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            ]
            assert not [ast.unparse(node) for node in written if ast.unparse(node).partition(".")[0] in theirs], path
