"""`chat` at a terminal, and `serve` under an OpenAI client."""

import io
import os
import re
import select
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
from generating import theirs
from models import drafter_config, tiny_model
from test_drafter import write
from test_generate_options import letters

import torch_marlin as tm
from torch_marlin.__main__ import main
from torch_marlin._commands import quantize
from torch_marlin._hf.tokenizer import load_tokenizer

ROOT = Path(__file__).parents[1]


@pytest.fixture
def saved(tmp_path):
    model, tokenizer = tiny_model("mixtral", num_hidden_layers=1, hidden_size=128, intermediate_size=128), letters()
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} bi {% endfor %}"
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)
    return model, tokenizer


def test_chat_keeps_the_conversation(saved, tmp_path, monkeypatch, capsys):
    model, tokenizer = saved
    monkeypatch.setattr("sys.stdin", io.StringIO("aj ak\ncl\n"))
    main(["chat", str(tmp_path), "--device", "cpu", "--max-new-tokens", "1"])
    first = theirs(model, [[1, 2, 16]], 1)[0]
    second = theirs(model, [[*first, 16, 35, 16]], 1)[0]
    assert capsys.readouterr().out.split() == [tokenizer.decode(row[-1:]) for row in (first, second)]


def test_chat_ends_at_the_tokenizers_end_of_turn(saved, tmp_path, monkeypatch, capsys):
    model, tokenizer = saved
    answer = theirs(model, [[1, 2, 16]], 9)[0][3:]
    end = next(at for at, token in enumerate(answer) if token != answer[0])
    tokenizer.eos_token = tokenizer.decode(answer[end])
    tokenizer.save_pretrained(tmp_path)
    monkeypatch.setattr("sys.stdin", io.StringIO("aj ak\n"))
    main(["chat", str(tmp_path), "--device", "cpu", "--max-new-tokens", "9"])
    assert capsys.readouterr().out.strip() == tokenizer.decode(answer[:end])


def test_a_message_that_is_too_long_does_not_end_a_chat_at_a_terminal(saved, tmp_path, monkeypatch, capsys):
    model, tokenizer = saved
    typed = io.StringIO("aj " * model.config.max_position_embeddings + "\naj ak\n")
    typed.isatty = lambda: True
    monkeypatch.setattr("sys.stdin", typed)
    monkeypatch.setattr("torch_marlin._commands.chat._line_reader", lambda: typed.readline)
    main(["chat", str(tmp_path), "--device", "cpu", "--max-new-tokens", "1"])
    shown = capsys.readouterr()
    assert shown.out.strip() == tokenizer.decode(theirs(model, [[1, 2, 16]], 1)[0][3:])
    assert "That message was dropped: the conversation must be shorter than the model's" in shown.err


def test_chat_takes_a_group_size(saved, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO())
    main(["chat", str(tmp_path), "--device", "cpu", "--format", "int4", "--group-size", "32"])
    assert "int4, group 32" in "".join(capsys.readouterr())


def test_a_terminal_edits_lines_and_takes_a_paste_whole():
    pty = pytest.importorskip("pty")
    pytest.importorskip("prompt_toolkit")
    code = "import sys; from torch_marlin._commands.chat import *; from torch_marlin._commands import chat\n"
    code += "print(repr(list(chat._questions(chat._line_reader()))), file=sys.stderr)"
    terminal, its_end = pty.openpty()
    options = {"stdin": its_end, "stdout": its_end, "stderr": subprocess.PIPE, "cwd": ROOT}
    child = subprocess.Popen(
        [sys.executable, "-W", "ignore", "-c", code], env=os.environ | {"TERM": "xterm"}, **options
    )
    messages = ["one\n\ntwo", "x" * 6000, "abc"]
    try:
        for typed in (*(f"\x1b[200~{text}\x1b[201~\r" for text in messages[:2]), "ac\x1b[Db\r", "\r"):
            shown = b""
            while b"\x1b[?2004h" not in shown:  # each prompt asks for bracketed paste
                assert select.select([terminal], [], [], 60)[0]
                shown += os.read(terminal, 1 << 16)
            for start in range(0, len(typed), 500):
                os.write(terminal, typed[start : start + 500].encode())
                while start + 500 < len(typed) and select.select([terminal], [], [], 0.02)[0]:
                    os.read(terminal, 1 << 16)
        assert child.communicate(timeout=60)[1].decode().splitlines()[-1] == repr(messages)
    finally:
        child.kill()


@contextmanager
def serving(folder, *options, start=("-m", "torch_marlin")):
    """Gives a function that asks a question without streaming and with it."""
    openai = pytest.importorskip("openai")
    pytest.importorskip("fastapi")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, *start, "serve", folder, *options, "--port", str(port), "--device", "cpu"]
    path = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
    server = subprocess.Popen(command, cwd=ROOT, env=os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": path})
    try:
        for _ in range(600):
            with socket.socket() as probe:
                if server.poll() is not None or not probe.connect_ex(("127.0.0.1", port)):
                    break
            time.sleep(0.2)
        client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1",
            api_key="none",
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

        def ask(question):
            messages = [{"role": "user", "content": question}]
            request = {"model": str(folder), "messages": messages, "max_tokens": 12, "temperature": 0}
            whole = client.chat.completions.create(**request).choices[0].message.content
            chunks = client.chat.completions.create(**request, stream=True)
            return whole, "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)

        yield ask
    finally:
        server.terminate()
        server.wait(30)


def test_an_openai_client_gets_the_engines_tokens(saved, tmp_path):
    model = tm.from_pretrained(tmp_path, format="int4", group_size=64, progress=False)
    want = saved[1].decode(tm.generate(model, [[1, 2, 16]], 12)[0, 3:])
    assert want != saved[1].decode(saved[0].generate(torch.tensor([[1, 2, 16]]), max_new_tokens=12)[0, 3:])
    with serving(tmp_path, "--format", "int4", "--group-size", "64") as ask:
        assert ask("aj ak") == (want, want)


REPORTS_DRAFTERS = """
from torch_marlin.__main__ import main
from torch_marlin._engine.drafting import Drafting

def report(self, drafter, policy, own=Drafting.__init__):
    print("drafting by", type(drafter).__name__, flush=True)
    own(self, drafter, policy)

Drafting.__init__ = report  # also in a process that the server spawns, which imports this file
if __name__ == "__main__":
    main()
"""


def test_the_server_drafts_for_a_float_model(saved, tmp_path, capfd):
    model, tokenizer = saved
    config = drafter_config("dspark", hidden_size=128, target_layer_ids=[0])
    (tmp_path / "drafter").mkdir()
    folder = write(tmp_path / "drafter", config, tm.Drafter(config).bfloat16().state_dict())
    want = tokenizer.decode(theirs(model, [[1, 2, 16]], 12)[0][3:])
    (script := folder / "serve.py").write_text(REPORTS_DRAFTERS)
    with serving(tmp_path, "--drafter", folder, start=[script]) as ask:
        assert ask("aj ak") == (want, want)
    assert capfd.readouterr().out.count("drafting by BlockDrafter") == 2


def test_quantize_saves_a_whole_folder_and_says_what_it_cost(saved, tmp_path, monkeypatch, capsys):
    model, tokenizer = saved
    (tmp_path / "preprocessor_config.json").write_text('{"size": 7}')
    early = [tokenizer.decode(token) for token in torch.randint(1, 64, (800,)).tolist()]
    late = [tokenizer.decode(token) for token in torch.randint(64, 128, (200,)).tolist()]
    (tmp_path / "text").write_text(" ".join(early + late) + " ")
    calls = {}
    for name in ("from_pretrained", "compare"):
        monkeypatch.setattr(quantize, name, calls.setdefault(name, mock.Mock(wraps=getattr(quantize, name))))
    out = tmp_path / "out"
    options = ["--linears", "--calibration", str(tmp_path / "text"), "--window", "100", "--calibration-tokens", "500"]
    main(["quantize", str(tmp_path), str(out), "--device", "cpu", *options])

    calibration = torch.tensor(calls["from_pretrained"].call_args_list[0].kwargs["calibration"])
    checked = torch.tensor(calls["compare"].call_args.args[2])
    assert calibration.shape == (5, 100) and calibration.max() < 64 <= checked.min()
    packed = tm.from_pretrained(out, progress=False)
    assert packed.model.layers[0].self_attn.q_proj.weight.format == "int8"
    assert (
        f"On 200 tokens that it was not calibrated on: {tm.compare(packed, model, checked)}" in capsys.readouterr().out
    )
    assert load_tokenizer(out).chat_template == tokenizer.chat_template
    assert (out / "preprocessor_config.json").read_text() == '{"size": 7}'


def test_quantize_takes_fp8(saved, tmp_path, capsys):
    model, tokenizer = saved
    tm.quantize_model(model, "fp8", linears=True, progress=False).save_pretrained(tmp_path, progress=False)
    (tmp_path / "text").write_text(" ".join(map(tokenizer.decode, range(1, 128))))
    options = ["--linears", "--calibration", str(tmp_path / "text"), "--device", "cpu"]
    main(["quantize", str(tmp_path), str(tmp_path / "out"), *options])
    layer = tm.from_pretrained(tmp_path / "out", progress=False).model.layers[0]
    assert (layer.mlp.experts.down.format, layer.self_attn.o_proj.weight.format) == ("int4", "fp8")
    assert 0 < float(re.search(r"KL divergence ([\d.]+),", capsys.readouterr().out)[1]) < 0.1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["."], "out: must be a new or empty folder, got '.'"),
        (["out", "--calibration", "absent"], "--calibration: must be a file of UTF-8 text, got 'absent'"),
        (["out", "--check", "model.safetensors"], "--check: must be a file of UTF-8 text"),
        (["out", "--calibration", "empty"], "--calibration: must hold text, got the empty 'empty'"),
        (["out", "--calibration", "utf-16"], "got 'utf-16' with NULs"),
        (["out", "--calibration", "text", "--check", "text"], "--check: must be other text"),
        (["text/out"], "out: must be writable"),
        (["out", "--window", "1"], "--window: must be a whole number from 2 up, got '1'"),
        (["out", "--format", "int9"], "error: --format: must be one of"),
        (["out", "--group-size", "7"], "error: --group-size: int4 takes one of"),
        (["out", "--format", "nvfp4", "--zero-points"], ": --zero-points: only integer formats"),
    ],
)
def test_quantize_refuses(arguments, message, saved, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("empty").write_text("\n")
    Path("text").write_text("Some words")
    Path("utf-16").write_text("Some words", "utf-16-le")
    with pytest.raises(SystemExit):
        main(["quantize", str(tmp_path), *arguments])
    assert message in capsys.readouterr().err and not Path("out").exists()


def test_quantize_can_be_interrupted_and_run_again(saved, tmp_path, monkeypatch, capsys):
    (out := tmp_path / "out").mkdir()
    (out / ".torch_marlin-lock").touch()  # as a killed run leaves it
    (tmp_path / "preprocessor_config.json").write_text("{}")
    command = ["quantize", str(tmp_path), str(out), "--device", "cpu", "--no-check"]
    with mock.patch.object(quantize.shutil, "copyfile", side_effect=KeyboardInterrupt), pytest.raises(SystemExit):
        main(command)
    assert not any(out.iterdir())
    main(command)
    assert load_tokenizer(out).chat_template == saved[1].chat_template
    monkeypatch.chdir(out)
    for arguments, message in (
        ([".", "../again", "--search-clipping"], "--search-clipping: needs weights to round"),
        (["owner/name", "owner/name"], "out: must differ from the model's name"),
        (["./absent", "../again"], "must be a checkpoint's folder or a Hub name"),
    ):
        with pytest.raises(SystemExit):
            main(["quantize", *arguments])
        assert message in capsys.readouterr().err
