import copy
import re
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from reference import SCHEMES, Layer, Scheme, assert_right, error
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from turns import EVERYTHING

import torch_marlin as tm
from torch_marlin._checkpoints.matrix import Matrix
from torch_marlin._checkpoints.stored import StoredWeight
from torch_marlin._parallel import Share

CHECKPOINTS = Path(__file__).parent / "data" / "checkpoints"
NAMES = sorted(path.name for path in CHECKPOINTS.iterdir() if path.is_dir())
ONE_GROUP_WIDE = ["mixtral-awq-int4", "qwen2moe-gptqv2-int8-asym", "qwen3moe-fp8-block", "qwen3moe-gptq-int4"]


@pytest.mark.parametrize("scheme", [scheme for scheme in SCHEMES if scheme.orders < 2], ids=str)
@pytest.mark.parametrize(("parallel", "ranks"), [("expert", 2), ("expert", 4), ("tensor", 2), ("tensor", 4)])
def test_rank_by_rank(device, scheme, parallel, ranks):
    """Three experts divide unevenly, and leave one of four ranks none."""
    layer = Layer(device, 3, 128, 512, scheme, bias=torch.float32)
    shares = [Share(parallel, rank, ranks).take(layer.module) for rank in range(ranks)]
    for tokens in (1, 20):
        inputs = layer.inputs(tokens)
        assert_right(sum(share(*inputs).float() for share in shares).bfloat16(), layer.want(*inputs))


def test_split_that_cuts_a_group():
    with pytest.raises(ValueError, match=r"whole groups of 128 of the 640 .* one of \[1, 5\] ranks, got 2"):
        Share("tensor", 0, 2).take(Layer("cpu", inner=640, scheme=Scheme("int4", 128)).module)


@pytest.fixture
def matrices_read(monkeypatch):
    """The routed experts' matrices whose codes have been read."""
    seen, read_stored = [], Matrix.read_stored

    def recording(matrix):
        if ".experts." in matrix.name:
            seen.append(matrix)
        return read_stored(matrix)

    monkeypatch.setattr(Matrix, "read_stored", recording)
    return seen


@pytest.mark.parametrize("name", [name for name in NAMES if name not in ONE_GROUP_WIDE])
def test_a_rank_reads_only_its_channels(name, matrices_read, monkeypatch):
    def load(**options):
        matrices_read.clear()
        layer = tm.from_pretrained(CHECKPOINTS / name, progress=False, **options).model.layers[0].mlp.experts
        return layer, sum(matrix.shape[0] * matrix.shape[1] for matrix in matrices_read)

    monkeypatch.setattr(Share, "of", lambda share, _: share)
    whole, all_codes = load()
    for share in (Share("tensor", rank, 2) for rank in range(2)):
        (got, own_codes), want = load(mesh=share), share.take(whole)
        torch.testing.assert_close(got.state_dict(), want.state_dict(), rtol=0, atol=0)
        assert own_codes == all_codes // (1 if "actorder" in name else 2) > 0


@pytest.mark.parametrize("name", ONE_GROUP_WIDE)
def test_parts_of_matrices_too_narrow_to_shard(name, matrices_read, monkeypatch):
    monkeypatch.setattr(Share, "of", lambda share, _: share)
    with pytest.raises(ValueError, match=r"one of \[1\] ranks, got 2"):
        tm.from_pretrained(CHECKPOINTS / name, mesh=Share("tensor", 0, 2), progress=False)
    assert not matrices_read
    tm.from_pretrained(CHECKPOINTS / name, progress=False)
    gate = StoredWeight(matrices_read[:1], torch.device("cpu"))
    whole, rows, columns = gate.dequantize(), slice(16, 48), slice(gate.shape[1] - matrices_read[0].group_size, None)
    assert torch.equal(gate.slice(rows=rows).dequantize(), whole[rows])
    assert torch.equal(gate.slice(columns=columns).dequantize(), whole[:, columns])


def check_distributed_checkpoint(split, folder, x):
    checkpoint.save(get_model_state_dict(split), checkpoint_id=folder)
    blank = copy.deepcopy(split)
    for tensor in blank.experts.buffers():
        tensor.zero_()
    state = get_model_state_dict(blank)
    checkpoint.load(state, checkpoint_id=folder)
    set_model_state_dict(blank, state)
    assert torch.equal(blank(x), split(x))

    own = f"rank_{dist.get_rank()}_"
    blank.load_state_dict(
        {re.sub(r"rank_\d_of_\d\.", "", key): tensor for key, tensor in state.items()}
    )  # as 0.1.0 saved it
    with pytest.raises(RuntimeError, match="Unexpected key.*rank_9"):
        blank.load_state_dict({key.replace(own, "rank_9_"): tensor for key, tensor in state.items()})


def run_rank(rank, ranks, folder):
    dist.init_process_group("gloo", f"file://{folder}/meeting", timedelta(seconds=120), ranks, rank)
    mesh = init_device_mesh("cpu", (ranks,))
    torch.manual_seed(0)
    whole = tm.nn.MoE(
        tm.nn.Router(torch.randn(3, 256) / 16, 2), Layer("cpu", 3, scheme=Scheme(orders=1), bias=torch.float32).module
    )
    x = torch.randn(7, 256, requires_grad=True)
    for parallel in ("expert", "tensor"):
        split = tm.shard(copy.deepcopy(whole), mesh, parallel)
        for module in (split, torch.compile(split, fullgraph=True, backend="aot_eager")):
            got, want = module(x), whole(x)
            assert error(got, want) < 1e-5
            assert error(*(torch.autograd.grad(y.square().sum(), x)[0] for y in (got, want))) < 1e-5
        check_distributed_checkpoint(split, Path(folder, parallel), x)

        four_ways = "qwen3moe-fp8-block" if parallel == "expert" else "qwen3moe-ct-nvfp4"
        for name in ("mixtral-gptq-int4-actorder", "gptoss-mxfp4") if ranks == 2 else (four_ways,):
            options = {"dtype": torch.float32, "progress": False}
            models = [
                tm.from_pretrained(CHECKPOINTS / name, **options, **extra)
                for extra in ({"mesh": mesh, "parallel": parallel}, {})
            ]
            assert error(*(model(torch.arange(16)[None]).logits for model in models)) < 1e-5
            assert (
                models[0].model.layers[0].mlp.experts.down.nbytes <= models[1].model.layers[0].mlp.experts.down.nbytes
            )
            with pytest.raises(ValueError, match="must be whole"):
                tm.save_pretrained(models[0], Path(folder, f"saved{rank}"), progress=False)
    dist.destroy_process_group()


@pytest.mark.parametrize("ranks", [2, 4] if EVERYTHING else [2])
def test_real_processes(ranks, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run_rank, (ranks, str(tmp_path)), ranks)
