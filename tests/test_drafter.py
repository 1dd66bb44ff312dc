import copy
import json
import pickle
from types import SimpleNamespace

import pytest
import torch
import transformers
from models import DRAFTERS, drafter_config, tiny_model
from safetensors import safe_open
from safetensors.torch import save_file
from vectors import FOLDER, load_case

import torch_marlin as tm
from torch_marlin._decoder.passes import Steps
from torch_marlin._engine.drafters import Anchors, DraftSampling, Seen
from torch_marlin._hf.drafter.layers import Convolution
from torch_marlin._hf.drafter.pairing import Pairing
from torch_marlin._hf.own_code.session import new_drafter_cache


def write(folder, config, weights):
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors")
    return folder


@torch.no_grad()
def block(drafter, taps, table, anchors):
    target = SimpleNamespace(
        config=transformers.Qwen3Config(),
        get_input_embeddings=lambda: SimpleNamespace(weight=table),
        get_output_embeddings=lambda: torch.nn.Linear(1, 1),
    )
    described = drafter._describe(Pairing(target, "it is a stand-in"))
    cache = new_drafter_cache(described, len(taps), 32, table.dtype, table.device)
    anchors = Anchors(anchors, torch.full_like(anchors, taps.shape[1]))
    described.observe(
        cache, Seen(Steps(torch.zeros_like(anchors.ids), taps.shape[1]), None, taps.flatten(0, 1)), anchors
    )
    return described.hidden(cache, anchors)


@torch.no_grad()
def test_dspark_vector(device, tmp_path):
    config = json.loads(safe_open(FOLDER / "drafter.safetensors", "pt").metadata()["config"])
    weights, want = load_case("drafter", "weights"), load_case("drafter", "block", device)
    folder = write(tmp_path, config, {f"model.{name}": tensor for name, tensor in weights.items()})
    drafter = tm.Drafter.from_pretrained(folder, device, torch.float32)
    table, head = (weights[f"{name}.weight"].to(device, torch.float32) for name in ("embed_tokens", "lm_head"))
    anchors, zeros = want["anchor_ids"], torch.zeros(2, 5, device=device)
    hidden = block(drafter, want["aux_hidden"].float(), table, anchors)
    tokens, _ = drafter.markov_head(hidden @ head.T, anchors, zeros, zeros[:, 0], zeros[:, 0] == 0)
    confidence = drafter.confidence_head(hidden, drafter.markov_head.embed(anchors, tokens))
    got = {"hidden": hidden, "base_logits": hidden @ head.T, "tokens": tokens, "confidence": confidence}
    torch.testing.assert_close(got, {name: want[name] for name in got}, atol=1e-4, rtol=1e-4)


def test_which_rows_draft():
    inputs = torch.randn(1, 6, 3 * 192), torch.randn(128, 192), torch.tensor([7])
    configs = [drafter_config("dspark", markov_rank=0, block_size=4), drafter_config("dflash", block_size=4)]
    configs.append(drafter_config("dspark", markov_rank=0, block_size=3, sample_from_anchor=False))
    every_row, *others = (tm.Drafter(config) for config in configs)
    for other in others:
        other.load_state_dict(every_row.state_dict())
        assert other.slots == 3 and torch.equal(block(other, *inputs), block(every_row, *inputs)[:, 1:])


@pytest.mark.parametrize(("options", "sees_later_rows"), [({}, False), ({"is_causal": False}, True)])
def test_sliding_window(options, sees_later_rows):
    config = drafter_config(
        "dspark", num_hidden_layers=1, layer_types=["sliding_attention"], sliding_window=3, **options
    )
    drafter, taps, table, anchors = (
        tm.Drafter(config),
        torch.randn(1, 6, 3 * 192),
        torch.randn(128, 192),
        torch.tensor([7]),
    )
    before = block(drafter, taps, table, anchors)
    for position, changed_rows in ((3, []), (4, [0]), (5, [0, 1])):
        other = taps.clone()
        other[0, position] += 1
        assert (block(drafter, other, table, anchors) != before).any(-1)[0].nonzero()[:, 0].tolist() == changed_rows
    table[127] += 1
    assert (block(drafter, taps, table, anchors) != before)[0, 0].any() == sees_later_rows


@torch.no_grad()
def test_convolution():
    conv, x = Convolution(8, 3, 4), torch.randn(1, 4, 8)
    conv.base_kernel.normal_()
    changes = conv.kernel_projection(x)[0].view(4, 2, 3, 2)

    def convolve(rows, e):
        def value(i, c):
            return sum(
                (conv.base_kernel[e, j, c] + changes[i, e, j, c // 4]) * rows[i - j, c] for j in range(min(i, 2) + 1)
            )

        return torch.tensor([[value(i, c) for c in range(8)] for i in range(4)])

    torch.testing.assert_close(conv(x, torch.tanh)[0], convolve(convolve(x[0], 0).tanh(), 1))


@pytest.mark.parametrize("kind", DRAFTERS)
def test_loading_and_copying(kind, tmp_path):
    drafter = tm.Drafter(config := drafter_config(kind, rope_theta=1e6))
    inputs = torch.randn(1, 6, 3 * 192), torch.randn(128, 192), torch.tensor([7])
    loaded = tm.Drafter.from_pretrained(write(tmp_path, config, drafter.state_dict()))
    for other in (loaded, copy.deepcopy(drafter), pickle.loads(pickle.dumps(drafter))):
        assert torch.equal(block(other, *inputs), block(drafter, *inputs))
    with pytest.raises(ValueError, match="other: .* does not use it"):
        tm.Drafter.from_pretrained(write(tmp_path, config, drafter.state_dict() | {"other": torch.ones(1)}))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"markov_head_type": "rnn"}, "markov_head_type: .* got 'rnn'"),
        ({"architectures": ["Eagle3"]}, "architectures: .* got 'Eagle3'"),
        ({"hidden_size": 64}, "hidden_size must be the target's 192, got 64"),
        ({"mask_token_id": 128}, "mask_token_id must be one of the embedding table's 128 rows, got 128"),
        ({"target_layer_ids": [0, 3]}, "target_layer_ids must be below the target's 3 layers"),
        ({"target_layer_ids": [1, 0]}, "layer_ids: must rise strictly"),
        ({"num_target_layers": 36}, "num_target_layers must be the target's 3, got 36"),
        ({"vocab_size": 100}, "vocab_size must cover"),
    ],
)
def test_drafter_that_does_not_fit(overrides, message):
    with pytest.raises(ValueError, match=message):
        tm.generate(tiny_model("mixtral"), [[1]], 2, tm.Drafter(drafter_config("dspark", **overrides)))


@pytest.mark.parametrize("name", ["glm-5.2-dspark", "inkling-dspark"])
def test_specforge_configs(name):
    with torch.device("meta"):
        drafter = tm.Drafter(json.loads((FOLDER.parent / "drafters" / f"{name}.json").read_text()))
    assert (drafter.slots, len(drafter.target_layer_ids), drafter.markov_head.markov_w2.in_features) == (7, 5, 256)
    assert drafter.confidence_head is not None


def test_nested_config(tmp_path):
    drafter = tm.Drafter(flat := drafter_config("dspark"))
    sizes = {key: flat.pop(key) for key in list(flat) if "hidden" in key or "heads" in key or key == "vocab_size"}
    taps = [each + 1 for each in flat.pop("target_layer_ids")]
    nested = flat | {"transformer_layer_config": sizes, "aux_hidden_state_layer_ids": taps, "draft_vocab_size": 128}
    assert tm.Drafter.from_pretrained(write(tmp_path, nested, drafter.state_dict()))._config == drafter._config
    for key, value in (("draft_vocab_size", 256), ("hidden_act", "gelu"), ("attention_mode", "mla")):
        with pytest.raises(ValueError, match=f"config.{key}: .*got '?{value}"):
            tm.Drafter.from_pretrained(write(tmp_path, nested | {key: value}, drafter.state_dict()))


@torch.no_grad()
def test_value_scale():
    inputs = torch.randn(1, 6, 3 * 192), torch.randn(128, 192), torch.tensor([7])
    scaled, plain = (
        tm.Drafter(drafter_config("dflash", attention_value_scale=0.25)),
        tm.Drafter(drafter_config("dflash")),
    )
    plain.load_state_dict(scaled.state_dict())
    for layer in plain.layers:
        layer.self_attn.v_proj.weight *= 0.25
    torch.testing.assert_close(block(scaled, *inputs), block(plain, *inputs))


@torch.no_grad()
def test_own_lm_head(tmp_path):
    config = drafter_config("dflash", has_own_lm_head=True)
    weights = tm.Drafter(config).state_dict()
    weights["lm_head.weight"].zero_()  # so that it drafts only token 0
    drafter, model = tm.Drafter.from_pretrained(write(tmp_path, config, weights)), tiny_model("mixtral")
    pairing = Pairing(model, "it is not asked for")
    cache = new_drafter_cache(drafter._describe(pairing), 1, 32, model.dtype, model.device)
    arguments = (cache, Anchors(torch.tensor([7]), torch.tensor([0])), 3, DraftSampling(None, None, None, 128, False))
    assert not drafter._describe(pairing).propose(*arguments).tokens.any()
    drafter.lm_head = None
    assert drafter._describe(pairing).propose(*arguments).tokens.any()
    assert pickle.loads(pickle.dumps(drafter)).lm_head is None  # as release 0.1 saved it


@pytest.mark.gpu
@pytest.mark.parametrize("kind", DRAFTERS)
@pytest.mark.parametrize("head_dim", [64, 24])
def test_block_on_the_kernels(kind, head_dim):
    windows = {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 4}
    drafter = tm.Drafter(drafter_config(kind, head_dim=head_dim, **windows)).bfloat16().float()
    taps, table, anchors = torch.randn(2, 6, 3 * 192).bfloat16(), torch.randn(128, 192).bfloat16(), torch.tensor([7, 9])
    want = block(drafter, taps.float(), table.float(), anchors)
    got = block(drafter.to("cuda", torch.bfloat16), taps.cuda(), table.cuda(), anchors.cuda())
    assert (got.cpu() - want).norm() < 0.02 * want.norm()
