import copy
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from reference import SCHEMES, Layer, Scheme, assert_right, error
from torch.distributed.device_mesh import init_device_mesh

import torch_marlin as tm
from torch_marlin._parallel import Share

CHECKPOINTS = Path(__file__).parent / "data" / "checkpoints"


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


@pytest.mark.parametrize("ranks", [2, 4])
def test_real_processes(ranks, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run_rank, (ranks, str(tmp_path)), ranks)
