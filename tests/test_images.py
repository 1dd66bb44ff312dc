"""Prompts with images, on the fused vision-language families."""

import pytest
import torch
import transformers
from family_sizes import TEXT
from test_in_transformers import handed  # noqa: F401

import torch_marlin as tm

IMAGE, START, END = 120, 121, 122
_TOKENS = {"image_token_id": IMAGE, "video_token_id": 123}
_VISION = {
    "depth": 2,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_heads": 2,
    "patch_size": 2,
    "out_hidden_size": 128,
}
_DEEP = {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16}
FAMILIES = {
    "qwen3_vl_moe": (_DEEP, {"vision_start_token_id": START, "vision_end_token_id": END}, [8, 4, 4], 1.0),
    "glm4v_moe": ({"image_size": 8}, {"image_start_token_id": START, "image_end_token_id": END}, [4, 2, 2], 0.5),
}


def with_images(family, device, dtype):
    vision, tokens, sections, rotated = FAMILIES[family]
    kind = transformers.CONFIG_MAPPING[family]
    text = {key: value for key, value in TEXT.items() if key in type(kind().text_config).__dataclass_fields__}
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections, "partial_rotary_factor": rotated}
    text |= {"rope_parameters": rope, "num_hidden_layers": 3, "initializer_range": 0.1, "eos_token_id": None}
    config = kind(text_config=text, vision_config=_VISION | vision | {"initializer_range": 0.2}, **_TOKENS, **tokens)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype).eval()
    model.generation_config.eos_token_id = None
    rows = [[5, START, *[IMAGE] * 12, END, 6, START, *[IMAGE] * 4, END, 7, 8], [9, 10], [START, *[IMAGE] * 4, END, 11]]
    ids = torch.nn.utils.rnn.pad_sequence([*map(torch.tensor, rows)], True, 0, "left")
    grids = torch.tensor([[1, 6, 8], [1, 4, 4], [1, 4, 4]])
    inputs = {"input_ids": ids, "attention_mask": (ids != 0).long(), "mm_token_type_ids": (ids == IMAGE).int()}
    inputs |= {"pixel_values": torch.randn(80, 3 * 2 * 2 * 2).to(dtype), "image_grid_thw": grids}
    model = tm.quantize_model(model, "int4", 32, progress=False).to(device)
    return model, {name: tensor.to(device) for name, tensor in inputs.items()}


@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_are_those_of_transformers(family, handed, monkeypatch):  # noqa: F811
    model, inputs = with_images(family, "cpu", torch.float32)
    options = {"max_new_tokens": 40, "do_sample": False}
    want = model.generate(**inputs, **options, return_dict_in_generate=True, output_logits=True)
    assert torch.equal(model.generate(**inputs, **options), want.sequences) and len(handed) == 1
    monkeypatch.setattr("torch_marlin._generation.fused._CPU_PASS_TOKENS", 7)  # which cuts through the images
    two_pages = 2 * 32 * 3 * 2 * 128 * 4
    for limits in ({}, {"max_concurrent": 2}, {"cache_memory": two_pages}):
        tokens, logprobs, stats = tm.generate(
            model, inputs, 40, logprobs=0, return_stats=True, num_return_sequences=2, **limits
        )
        assert stats.path == "fused" and torch.equal(tokens[1::2], want.sequences)
        best = torch.stack(want.logits, 1).log_softmax(-1).amax(-1)
        torch.testing.assert_close(logprobs.chosen[::2], best, atol=1e-3, rtol=0)


def test_other_pixels_share_no_pages():
    model, inputs = with_images("qwen3_vl_moe", "cpu", torch.float32)
    first = tm.generate(model, inputs, 8, reuse_cache=True)
    inputs["pixel_values"].neg_()
    again, stats = tm.generate(model, inputs, 8, reuse_cache=True, return_stats=True)
    assert not stats.reused_tokens and not torch.equal(again, first)


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_on_a_gpu(family):
    model, inputs = with_images(family, "cuda", torch.float16)
    tokens, logprobs, stats = tm.generate(model, inputs, 6, logprobs=0, return_stats=True)
    forced = {"prefix_allowed_tokens_fn": lambda row, ids: [int(tokens[row, len(ids)])], "max_new_tokens": 6}
    logits = model.generate(**inputs, **forced, return_dict_in_generate=True, output_logits=True).logits
    want = torch.stack(logits, 1).log_softmax(-1).gather(2, tokens[:, -6:, None])[..., 0]
    assert stats.cuda_graph and (logprobs.chosen - want).abs().median() < 0.01  # some token may choose other experts


def test_a_model_on_its_own_code_is_refused_them():
    model, inputs = with_images("qwen3_vl_moe", "cpu", torch.float32)
    model.lm_head.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="input_ids: must hold only text for this model, since a Linear has a hook"):
        tm.generate(model, inputs, 2)
