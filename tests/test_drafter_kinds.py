"""Each kind of drafter's own logits, against an independent reference. A wrong drafter would change no output."""

import copy
import json
import pickle
import re

import pytest
import torch
import transformers
from encoders import FP8, GPTQ, fp4, fp8, gptq
from generating import on_own_code, ours, ours_with_stats
from models import drafter_config, tiny_model
from released import TRANSFORMERS
from safetensors.torch import load_file, save_file
from test_blocks import floats
from test_drafter import write
from test_wiring import INKLING
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu

import torch_marlin as tm
from torch_marlin._engine.drafters import heads
from torch_marlin._engine.drafters.policy import Choice, DraftPolicy
from torch_marlin._engine.drafting import Drafting
from torch_marlin._engine.replay import Replays
from torch_marlin._generation.kept import kept_for

DRAFTS = 3
PAUSE = 3  # steps
LAYER_0 = r"model\.(llm\.)?layers\.0\."
PROMPTS = [list(range(3, 48)), [9, 4, 7]]
# The family, the prefixes of its layers with the model's layers that they are like, and its other tensors' names.
QWEN = ({"mtp.layers.0.": 1}, ("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm", "mtp.fc"))
GLM = ({"model.layers.2.": 1}, [f"model.layers.2.{name}" for name in ("enorm", "hnorm", "shared_head.norm", "eh_proj")])
NEMOTRON_PARTS = [f"mtp.layers.{name}" for name in ("0.enorm", "0.hnorm", "1.final_layernorm", "0.eh_proj")]
MTP = {"qwen3_5_moe_text": QWEN, "qwen3_next": QWEN, "glm4_moe": GLM, "glm4_moe_lite": GLM, "deepseek_v3": GLM}
MTP["nemotron_h"] = (None, NEMOTRON_PARTS)


def shaken(module):
    module = copy.deepcopy(module)
    for parameter in module.parameters():
        parameter.data += 0.3 * parameter.data.std().nan_to_num().clamp(min=0.05) * torch.randn_like(parameter)
    return module


def write_with_mtp(folder, family, encode=None, settings=None, model=None):
    """Returns the model, and in another of its kind the layers whose tensors were stored as the prediction layer's."""
    model = model or floats(family)
    likes, names = MTP[family]
    if likes is None:
        kinds = [type(layer.mixer).__name__ for layer in model.model.layers]
        likes = {"mtp.layers.0.": kinds.index("NemotronHAttention"), "mtp.layers.1.": kinds.index("NemotronHMoE")}
    other = shaken(model)
    other.save_pretrained(folder)
    stored = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    extra = {
        prefix + name.split(f"layers.{index}.")[1]: each
        for prefix, index in likes.items()
        for name, each in stored.items()
        if f"layers.{index}." in name
    }
    parts = [shaken(list(model.model.children())[2]) for _ in range(3)]
    parts.append(torch.nn.Linear(2 * model.config.hidden_size, model.config.hidden_size, bias=False))
    extra |= {f"{name}.weight": part.weight.detach() for name, part in zip(names, parts, strict=True)}
    model.save_pretrained(folder)
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()} | extra
    for name in [name for name in tensors if encode and name.endswith("_proj.weight")]:
        tensors |= {name[:-6] + key: part.contiguous() for key, part in encode(tensors.pop(name))[0].items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text()) | {"num_nextn_predict_layers": 1}
    (folder / "config.json").write_text(json.dumps(config | ({"quantization_config": settings} if settings else {})))
    return model, [other.model.layers[index] for index in likes.values()], parts


def run_layers(model, layers, x):
    """transformers' own code for these layers, from position 0 and without the last norm."""
    stack = copy.copy(model.model)
    stack._modules = dict(stack._modules)
    stack.layers = torch.nn.ModuleList(layers)
    setattr(stack, list(stack._modules)[2], torch.nn.Identity())
    stack.config = copy.deepcopy(stack.config)
    if getattr(stack.config, "layer_types", None) and model.config.model_type != "nemotron_h":
        stack.config.layer_types = ["full_attention"] * len(stack.config.layer_types)
    return stack(inputs_embeds=x[None], use_cache=False).last_hidden_state[0]


@pytest.fixture
def check_drafts(monkeypatch):
    """reference(text, drafts): the logits of the draft that follows those. The text ends with the anchor."""
    steps = []

    def propose(self, cache, batch, rows, count, columns=None, own=Drafting.propose):
        steps.append({"positions": batch.positions[:rows].tolist(), "best": []})
        draft = own(self, cache, batch, rows, count, columns)
        steps[-1]["drafts"] = draft.tokens.tolist()
        return draft

    def draw(head, hidden, depth, sampling, own=heads._draw):
        steps[-1]["best"].append(head.best(hidden, 8, sampling.valid_vocab))
        return own(head, hidden, depth, sampling)

    monkeypatch.setattr(Drafting, "propose", propose)
    monkeypatch.setattr(heads, "_draw", draw)
    monkeypatch.setattr("torch_marlin._engine.workspace.new_replays", lambda device: Replays())
    monkeypatch.setattr("torch_marlin._generation.fused._CPU_PASS_TOKENS", 20)

    def verify(drafts, logits, verify_lens=None, valid_vocab=None, own=tm.ops.verify_greedy):
        """Accepts any first two drafts at every other step, as if the drafter were good."""
        if drafts.shape[1] and len(steps) % 2:
            logits = logits.scatter(2, drafts[:, :2, None], 1e4)
        return own(drafts, logits, verify_lens, valid_vocab)

    monkeypatch.setattr(tm.ops, "verify_greedy", verify)

    @torch.no_grad()
    def check(model, drafter, reference):
        texts, stats = ours_with_stats(model, PROMPTS, 9, drafter, draft_tokens=DRAFTS, stop_tokens=[])
        assert stats.path == "fused" and stats.acceptance_length > 1.9
        compare(texts, steps[:3], reference)

        steps.clear()
        monkeypatch.setattr(DraftPolicy, "choose", after_a_pause)
        texts, _ = ours_with_stats(model, PROMPTS, 9, drafter, stop_tokens=[])
        assert len(steps[PAUSE]["best"]) == DRAFTS
        compare(texts, [steps[PAUSE]], reference)

    def after_a_pause(policy, requests):
        """The drafter must have followed the steps in which it drafted nothing."""
        return Choice(DRAFTS if len(steps) == PAUSE else 0, None, [(1,) * DRAFTS] * len(requests))

    def compare(texts, drafted, reference):
        for step in drafted:
            for row, position in enumerate(step["positions"]):
                for depth, (values, ids) in enumerate(step["best"]):
                    want = reference(texts[row][: position + 1], step["drafts"][row][:depth])
                    assert ids[row, 0] == want.argmax() == step["drafts"][row][depth]
                    torch.testing.assert_close(values[row], want[ids[row]], atol=1e-3, rtol=1e-3)

    return check


@pytest.mark.parametrize("family", MTP)
def test_prediction_layer(family, tmp_path, check_drafts):
    model, layers, (embedding_norm, hidden_norm, norm, join) = write_with_mtp(tmp_path, family)

    def reference(text, drafts):
        states = model.model(torch.tensor([text[:-1]]), use_cache=False).last_hidden_state[0]
        for depth in range(len(drafts) + 1):
            embedded = model.get_input_embeddings()(torch.tensor(text[1:] + drafts[:depth]))
            x = join(torch.cat((embedding_norm(embedded), hidden_norm(states)), 1))
            states = torch.cat((states, norm(run_layers(model, layers, x))[-1:]))
        return model.lm_head(states[-1])

    check_drafts(tm.from_pretrained(tmp_path, progress=False), "mtp", reference)


@pytest.mark.parametrize(("family", "has_norm"), [("inkling_text", False), ("inkling_mm_model", True)])
def test_inklings_prediction_layer_as_transformers_runs_it(family, has_norm, tmp_path, check_drafts):
    sizes = {"mlp_layer_types": ["dense", "sparse"], "num_mtp_layers": 1, "chain_hidden_post_norm": has_norm}
    floats(family, **INKLING | sizes | {"mtp_local_layer_ids": [0] * has_norm or None}).save_pretrained(tmp_path)
    tensors = {name: each.clone() for name, each in load_file(tmp_path / "model.safetensors").items()}
    block = {name.split("layers.0.")[1]: each for name, each in tensors.items() if re.match(LAYER_0, name)}
    if not has_norm:  # its attention then has no window, as that of the model's second layer
        block |= {name.split("layers.1.")[1]: each for name, each in tensors.items() if "layers.1.self_attn" in name}
    own = {f"transformer_block.{name}": each + 0.05 * torch.randn_like(each) for name, each in block.items()}
    own |= {f"{name}.weight": 0.5 + torch.rand(128) for name in ("embed_norm", "hidden_norm")}
    own |= {"input_proj.weight": torch.randn(128, 256) / 16}
    tensors |= {f"model.mtp.layers.0.{name}": each for name, each in own.items()}
    tensors |= {"model.mtp.chain_norm.weight": 0.5 + torch.rand(128)} if has_norm else {}
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    ours = tm.from_pretrained(tmp_path, progress=False)
    if TRANSFORMERS == "5.17":
        pytest.skip("its MtpModel has no forward_layer")
    model = type(floats(family)).from_pretrained(tmp_path)
    theirs = transformers.modeling_layers.MtpModel.from_pretrained(model)

    def reference(text, drafts):
        states = model.model(torch.tensor([text[:-1]]), use_cache=False).last_hidden_state
        for depth in range(len(drafts) + 1):
            ids = torch.tensor([text[1:] + drafts[:depth]])
            made = theirs.forward_layer(0, states, torch.arange(ids.shape[1])[None], None, input_ids=ids)
            states = torch.cat((states, made[:, -1:]), 1)
        return theirs._project_to_logits(states[0, -1])

    check_drafts(ours, "mtp", reference)


def test_prediction_layer_as_transformers_runs_it(tmp_path, check_drafts):
    write_with_mtp(tmp_path, "glm4_moe")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2\."]  # where it looks for them
    theirs = transformers.modeling_layers.MtpModel.from_pretrained(model)

    def reference(text, drafts):
        states = model.model(torch.tensor([text[:-1]]), use_cache=False).last_hidden_state
        for depth in range(len(drafts) + 1):
            ids = torch.tensor([text[1:] + drafts[:depth]])
            positions = torch.arange(1, ids.shape[1] + 1)[None]
            embedded = theirs.embed_tokens(ids)
            mask = torch.full((ids.shape[1],) * 2, -torch.inf).triu(1)[None, None]
            made = theirs.layers[0](embedded, states, theirs.rotary_emb(embedded, positions), mask, positions, None)
            states = torch.cat((states, made[:, -1:]), 1)
        return theirs.shared_head(states[0, -1])

    check_drafts(tm.from_pretrained(tmp_path, progress=False), "mtp", reference)


@pytest.mark.parametrize(("settings", "encode"), [(FP8, fp8()), (GPTQ, gptq())])
def test_a_quantized_prediction_layer_stays_packed(settings, encode, tmp_path):
    write_with_mtp(tmp_path, "glm4_moe", encode, settings)
    model = tm.from_pretrained(tmp_path, progress=False)
    assert kept_for(model).drafter_store is None
    assert ours(model, PROMPTS, 6, "mtp", draft_tokens=2) == ours(model, PROMPTS, 6)
    module = kept_for(model).drafter_store.once("module", None)
    _, stored = model._prediction_layers.read()
    gate_up, _ = module.layers[0].mlp.experts.dequantize()
    assert torch.equal(gate_up[1, 128:], stored["model.layers.2.mlp.experts.1.up_proj.weight"].dequantize())
    assert torch.equal(module.join.weight.dequantize(), stored["model.layers.2.eh_proj.weight"].dequantize())
    tm.free_caches(model)
    assert kept_for(model).drafter_store is None


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe_text", "nemotron_h", "granitemoe"])
def test_small_model(family, check_drafts):
    small = floats(family)
    check_drafts(floats("mixtral"), small, lambda text, drafts: small(torch.tensor([text + drafts])).logits[0, -1])


EAGLE = {"architectures": ["LlamaForCausalLMEagle3"], "hidden_size": 192, "intermediate_size": 64, "vocab_size": 128}
EAGLE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 1, "rope_theta": 500.0}


def eagle(**options):
    drafter = shaken(tm.Eagle3Drafter(EAGLE | options))
    if drafter.d2t is not None:
        drafter.d2t.copy_(torch.randperm(128)[: len(drafter.d2t)] - torch.arange(len(drafter.d2t)))
    return drafter


@pytest.mark.parametrize(
    "options",
    [
        {"draft_vocab_size": 40},
        {"norm_before_residual": True, "norm_before_fc": True, "has_own_embedding": True},
        {"fc_norm": True, "norm_output": True, "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 5]}},
    ],
)
def test_eagle3(options, tmp_path, check_drafts):
    model = tiny_model("mixtral", num_hidden_layers=8)
    weights = eagle(**options).state_dict()
    stored = {
        name.replace("midlayer.", "layers.0." if "fc_norm" in options else "midlayer."): each
        for name, each in weights.items()
    }
    save_file(stored, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(EAGLE | options | {"has_own_embedding": None}))

    def norm(name, x):
        return rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], 1e-6)

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T

    def turned(x):
        angles = torch.arange(x.shape[1])[:, None] * 500 ** -(torch.arange(24) / 24)
        pairs = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones(()), angles)
        return torch.cat((pairs.real, pairs.imag), -1)

    def reference(text, drafts):
        entering = model(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
        taps = [entering[index][0] for index in ((0, 5) if "fc_norm" in options else (2, 4, 5))]
        taps = torch.cat([norm(f"fc_norm.{i}", tap) if "fc_norm" in options else tap for i, tap in enumerate(taps)], 1)
        states = linear("fc", norm("input_norm", taps) if "norm_before_fc" in options else taps)
        table = weights.get("embed_tokens.weight", model.get_input_embeddings().weight)
        for depth in range(len(drafts) + 1):
            normed = norm("midlayer.hidden_norm", states)
            x = torch.cat((norm("midlayer.input_layernorm", table[text[1:] + drafts[:depth]]), normed), 1)
            q, k, v = (linear(f"midlayer.self_attn.{n}_proj", x).unflatten(1, (-1, 48)).transpose(0, 1) for n in "qkv")
            attended = scaled_dot_product_attention(turned(q), turned(k), v, is_causal=True, enable_gqa=True)
            r = normed if "norm_before_residual" in options else states
            r = r + linear("midlayer.self_attn.o_proj", attended.transpose(0, 1).flatten(1))
            x = norm("midlayer.post_attention_layernorm", r)
            inner = silu(linear("midlayer.mlp.gate_proj", x)) * linear("midlayer.mlp.up_proj", x)
            r = (r + linear("midlayer.mlp.down_proj", inner))[-1:]
            states = torch.cat((states, norm("norm", r) if "norm_output" in options else r))
        logits = linear("lm_head", norm("norm", r))[0]
        ids = torch.arange(len(logits)) + weights.get("d2t", 0)
        return torch.full((128,), -torch.inf).index_put((ids,), logits)

    check_drafts(model, pickle.loads(pickle.dumps(tm.load_drafter(tmp_path))), reference)


NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}


def block_logits(model, weights, text, rows):
    """Of a block's rows, for a drafter with taps [-1, 0] whose first layer has a window of 6."""

    def norm(name, x):
        return rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], 1e-6)

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T

    def turned(x):
        angles = torch.arange(len(x))[:, None, None] * 10000 ** -(torch.arange(16) / 16)
        pairs = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones(()), angles)
        return torch.cat((pairs.real, pairs.imag), -1)

    streams = model(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
    context = norm("hidden_norm", linear("fc", torch.cat(streams[:2], 2)[0]))
    x = model.get_input_embeddings().weight[[text[-1]] + [127] * (rows - 1)]
    behind = torch.arange(len(context), len(context) + rows)[:, None] - torch.arange(len(context) + rows)
    for layer, is_hidden in (("layers.0", (behind < 0) | (behind >= 6)), ("layers.1", torch.tensor(False))):
        own = f"{layer}.self_attn"
        both = torch.cat((context, norm(f"{layer}.input_layernorm", x)))
        q, k, v = (linear(f"{own}.{name}_proj", both).unflatten(1, (-1, 32)) for name in "qkv")
        q = turned(norm(f"{own}.q_norm", q))[-rows:]
        k = turned(norm(f"{own}.k_norm", k)).repeat_interleave(2, 1)
        scores = (torch.einsum("qhd,khd->hqk", q, k) / 32**0.5).masked_fill(is_hidden, -torch.inf)
        sinks = weights[f"{own}.attention_sink_bias"][:, None, None].expand(-1, rows, 1)
        probs = torch.cat((scores, sinks), 2).softmax(2)[..., :-1]
        x = x + linear(f"{own}.o_proj", torch.einsum("hqk,khd->qhd", probs, v.repeat_interleave(2, 1)).flatten(1))
        y = norm(f"{layer}.post_attention_layernorm", x)
        inner = silu(linear(f"{layer}.mlp.gate_proj", y)) * linear(f"{layer}.mlp.up_proj", y)
        x = x + linear(f"{layer}.mlp.down_proj", inner)
    return norm("norm", x) @ weights.get("lm_head.weight", model.lm_head.weight).T


@pytest.mark.parametrize(
    ("kind", "columns", "settings", "encode"),
    [
        ("dflash", 128, GPTQ, gptq()),
        ("dflash", 40, FP8, fp8()),
        ("dspark", 128, NVFP4, fp4("nvfp4")),
        ("dspark", 40, GPTQ, gptq()),
        ("dspark", 43, FP8, fp8()),  # a head that cannot stay packed
    ],
)
@torch.no_grad()
def test_quantized_block_drafter_with_sinks(kind, columns, settings, encode, tmp_path, monkeypatch):
    model = floats("qwen3_5_moe_text")
    config = drafter_config(kind, hidden_size=128, intermediate_size=128, target_layer_ids=[-1, 0])
    config |= {"attention_sink_bias": True, "draft_vocab_size": columns}
    config |= {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}
    weights = {name: each + 0.02 * torch.randn(each.shape) for name, each in tm.Drafter(config).state_dict().items()}
    ids = torch.arange(128)
    if columns < 128:
        ids = torch.randperm(128)[:columns]
        weights["d2t"] = ids - torch.arange(columns)
    stored = {}
    for name, weight in weights.items():
        if name.endswith(("_proj.weight", "fc.weight", "lm_head.weight")):
            parts, weights[name] = encode(weight)
            stored |= {name.removesuffix("weight") + key: part.contiguous() for key, part in parts.items()}
        else:
            stored[name] = weight.normal_(2, 1) if "sink" in name else weight
    drafter = tm.load_drafter(write(tmp_path, config | {"quantization_config": settings}, stored))
    drafter = pickle.loads(pickle.dumps(copy.deepcopy(drafter)))
    assert isinstance(drafter.fc, tm.nn.Linear) and isinstance(drafter.layers[1].mlp.down_proj, tm.nn.Linear)
    steps = []

    def logits(self, hidden, own=heads.Head.logits):
        steps.append([own(self, hidden)])
        return steps[-1][0]

    def propose(self, cache, batch, rows, *args, own=Drafting.propose):
        draft = own(self, cache, batch, rows, *args)
        steps[-1] += [batch.positions[:rows].tolist(), draft]
        return draft

    monkeypatch.setattr(heads.Head, "logits", logits)
    monkeypatch.setattr(Drafting, "propose", propose)
    monkeypatch.setattr("torch_marlin._engine.workspace.new_replays", lambda device: Replays())
    texts = ours(model, PROMPTS, 9, drafter, temperature=1.0, seed=0)
    for got, positions, draft in steps[:2]:
        for row, position in enumerate(positions):
            text = texts[row][: position + 1]
            want = block_logits(model, weights, text, 4)[-drafter.slots :]
            torch.testing.assert_close(got[row], want, atol=1e-3, rtol=1e-3)
            if kind == "dflash":
                assert torch.equal(draft.tokens[row], ids[want.argmax(1)])
                continue
            before = weights["markov_head.markov_w1.weight"][[text[-1], *draft.tokens[row, :-1].tolist()]]
            probs = (want + before @ weights["markov_head.markov_w2.weight"].T).softmax(1)
            want = torch.zeros(4, 128).index_copy(1, ids, probs)
            torch.testing.assert_close(draft.probs[row], want, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("is_fused", [True, False])
def test_a_block_stays_whole_when_few_of_its_drafts_are_taken(is_fused, monkeypatch):
    """Its last rows lie in the next page, and then past the positions that the model itself needs."""
    model = floats("mixtral") if is_fused else on_own_code(floats("mixtral"))
    config = drafter_config("dflash", hidden_size=128, target_layer_ids=[-1, 0], attention_sink_bias=True)
    config |= {"block_size": 16, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}
    drafter = shaken(tm.Drafter(config))
    seen = []

    def logits(self, hidden, own=heads.Head.logits):
        seen.append(own(self, hidden))
        return seen[-1]

    monkeypatch.setattr(heads.Head, "logits", logits)
    monkeypatch.setattr("torch_marlin._engine.workspace.new_replays", lambda device: Replays())
    for length in (25, 503):
        seen.clear()
        text = ours(model, [torch.randint(1, 127, (length,)).tolist()], 2, drafter, draft_tokens=1)[0]
        with torch.no_grad():
            want = block_logits(model, drafter.state_dict(), text[:-1], 16)[1]
        torch.testing.assert_close(seen[0][0, 0], want, atol=1e-3, rtol=1e-3)


def assistant_for(model, ordered=False):
    text = model.config.to_dict() | {"hidden_size": 32, "enable_moe_block": False, "vocab_size_per_layer_input": 0}
    text |= {"num_kv_shared_layers": text["num_hidden_layers"], "kv_sharing_modes": None}
    text = {key: value for key, value in text.items() if value is not None}
    clusters = {"use_ordered_embeddings": ordered, "num_centroids": 16, "centroid_intermediate_top_k": 3}
    config = transformers.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=128, **clusters)
    drafter = shaken(transformers.Gemma4AssistantForCausalLM(config)).eval()
    if ordered:
        drafter.masked_embedding.token_ordering.copy_(torch.randperm(128))
    return drafter


@pytest.mark.parametrize("ordered", [False, True])
def test_gemmas_assistant(ordered, tmp_path, check_drafts):
    model = floats("gemma4_text", sliding_window=8)
    drafter = assistant_for(model, ordered)
    drafter.save_pretrained(tmp_path)

    def reference(text, drafts):
        seen = model.model(torch.tensor([text[:-1]]), use_cache=False, return_shared_kv_states=True)
        keys = dict(seen.shared_kv_states)
        keys["sliding_attention"] = tuple(each[:, :, -7:] for each in keys["sliding_attention"])  # as its cache has
        state = seen.last_hidden_state[:, -1:]
        for token in (text[-1], *drafts):
            x = torch.cat((model.get_input_embeddings()(torch.tensor([[token]])), state), 2)
            out = drafter(inputs_embeds=x, position_ids=torch.tensor([[len(text) - 1]]), shared_kv_states=keys)
            state = out.last_hidden_state
        return out.logits[0, 0]

    check_drafts(model, tm.load_drafter(tmp_path), reference)


def test_lookup_proposes_what_followed_the_longest_and_latest_match(monkeypatch):
    seen = []

    def propose(self, cache, batch, rows, *args, own=Drafting.propose):
        seen.append((int(batch.positions[0]), (draft := own(self, cache, batch, rows, *args)).tokens[0].tolist()))
        return draft

    monkeypatch.setattr(Drafting, "propose", propose)
    monkeypatch.setattr("torch_marlin._engine.workspace.new_replays", lambda device: Replays())
    prompt = torch.randint(3, (60,)).tolist()
    options = {"draft_tokens": 6, "valid_vocab": 3, "temperature": 3.0, "seed": 0, "stop_tokens": []}
    for model in (tiny_model("mixtral"), on_own_code(tiny_model("mixtral"))):
        seen.clear()
        whole = ours(model, [prompt], 60, "lookup", **options)[0]
        for position, drafts in seen:
            text = whole[: position + 1]
            _, end = max(
                (length, end)
                for end in range(position)
                for length in range(1, min(end + 1, 16) + 1)
                if text[end + 1 - length : end + 1] == text[-length:]
            )
            assert drafts == (text[end + 1 :] * 6)[:6]
        assert 10 < len(seen) < 59
