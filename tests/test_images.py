"""Prompts with images, on the fused vision-language families."""

import copy
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import transformers
from family_sizes import TEXT
from test_blocks import floats
from test_in_transformers import handed  # noqa: F401

import torch_marlin as tm

IMAGE, START, END = 120, 121, 122
AUDIO, AUDIO_START = 124, 125
_TOKENS = {"image_token_id": IMAGE, "video_token_id": 123}
_VISION = {
    "depth": 2,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_heads": 2,
    "patch_size": 2,
    "out_hidden_size": 128,
    "initializer_range": 0.2,
}
_DEEP = {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16}
_AUDIO = {"num_mel_bins": 8, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 32, "d_model": 32}
_AUDIO |= {"output_dim": 128, "downsample_hidden_size": 4, "initializer_range": 0.2}
_OCR_LAYER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.2}
_OCR_VISION = {
    "sam_config": _OCR_LAYER | {"image_size": 16, "patch_size": 4, "window_size": 2, "downsample_channels": [8, 32]},
    "encoder_config": _OCR_LAYER | {"intermediate_size": 32, "num_key_value_heads": 2, "vocab_size": 8},
}


def _rope(sections, rotated=1.0):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections, "partial_rotary_factor": rotated}
    return {"rope_parameters": rope}


# The fields of each family's text config, and those of the whole.
FAMILIES = {
    "qwen3_vl_moe": (
        _rope([8, 4, 4]),
        _TOKENS | {"vision_config": _VISION | _DEEP, "vision_start_token_id": START, "vision_end_token_id": END},
    ),
    "glm4v_moe": (
        _rope([4, 2, 2], 0.5),
        _TOKENS
        | {"vision_config": _VISION | {"image_size": 8}, "image_start_token_id": START, "image_end_token_id": END},
    ),
    "qwen3_omni_moe_thinker": (
        _rope([8, 4, 4]),
        _TOKENS
        | {"vision_config": _VISION | _DEEP, "vision_start_token_id": START}
        | {"audio_config": _AUDIO, "audio_token_id": AUDIO, "audio_start_token_id": AUDIO_START},
    ),
    "deepseek_ocr2": (
        {"mlp_layer_types": ["dense", "sparse", "sparse"], "max_position_embeddings": 1024},
        {"vision_config": _OCR_VISION, "image_token_id": IMAGE},
    ),
}


def _prompts(*rows):
    ids = torch.nn.utils.rnn.pad_sequence([*map(torch.tensor, rows)], True, 0, "left")
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def _inputs(family, dtype):
    if family == "deepseek_ocr2":  # each view is 144 tokens, and one more ends an image
        inputs = _prompts([5, *[IMAGE] * (2 * 144 + 1), 6, 7], [9, 10], [*[IMAGE] * (144 + 1), 11])
        views = torch.randn(3, 3, 16, 16).to(dtype)
        local = {"pixel_values_local": views[2:], "num_local_patches": torch.tensor([1, 0])}
        return inputs | {"pixel_values": views[:2]} | local
    two_images = [5, START, *[IMAGE] * 12, END, 6, START, *[IMAGE] * 4, END, 7, 8]
    inputs = _prompts(two_images, [9, 10], [START, *[IMAGE] * 4, END, 11])
    inputs["pixel_values"] = torch.randn(80, 3 * 2 * 2 * 2).to(dtype)
    inputs["image_grid_thw"] = torch.tensor([[1, 6, 8], [1, 4, 4], [1, 4, 4]])
    if family != "qwen3_omni_moe_thinker":
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == IMAGE).int()
    return inputs


def with_images(family, device, dtype):
    own_text, fields = copy.deepcopy(FAMILIES[family])
    kind = transformers.CONFIG_MAPPING[family]
    text = {key: value for key, value in TEXT.items() if key in type(kind().text_config).__dataclass_fields__}
    text |= {"num_hidden_layers": 3, "initializer_range": 0.1, "eos_token_id": None} | own_text
    config = kind(text_config=text, **fields)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype).eval()
    model.generation_config.eos_token_id = None
    inputs = _inputs(family, dtype)
    model = tm.quantize_model(model, "int4", 32, progress=False).to(device)
    return model, {name: tensor.to(device) for name, tensor in inputs.items()}


@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_are_those_of_transformers(family, handed, monkeypatch):  # noqa: F811
    model, inputs = with_images(family, "cpu", torch.float32)
    options = {"max_new_tokens": 40, "do_sample": False}
    want = model.generate(**inputs, **options, return_dict_in_generate=True, output_logits=True)
    assert torch.equal(model.generate(**inputs, **options), want.sequences) and len(handed) == 1
    monkeypatch.setattr("torch_marlin._generation.fused._CPU_PASS_TOKENS", 7)  # which cuts through the images
    pages = -(-want.sequences.shape[1] // 32)  # just what the longest request needs
    for limits in ({}, {"max_concurrent": 2}, {"cache_memory": pages * 32 * 3 * 2 * 128 * 4}):
        tokens, logprobs, stats = tm.generate(
            model, inputs, 40, logprobs=0, return_stats=True, num_return_sequences=2, **limits
        )
        assert stats.path == "fused" and torch.equal(tokens[1::2], want.sequences)
        best = torch.stack(want.logits, 1).log_softmax(-1).amax(-1)
        torch.testing.assert_close(logprobs.chosen[::2], best, atol=1e-3, rtol=0)


def test_a_prompt_with_sound():
    model, _ = with_images("qwen3_omni_moe_thinker", "cpu", torch.float32)
    inputs = _prompts([5, AUDIO_START, *[AUDIO] * 5, 126, 6], [9, 10])
    inputs |= {"input_features": torch.randn(1, 8, 40), "feature_attention_mask": torch.ones(1, 40, dtype=torch.long)}
    want = model.generate(**inputs, max_new_tokens=12, do_sample=False, disable_compile=True)
    tokens, stats = tm.generate(model, inputs, 12, return_stats=True)
    assert stats.path == "fused" and torch.equal(tokens, want)


def test_a_video_whose_frames_fall_between_positions():
    model, _ = with_images("qwen3_omni_moe_thinker", "cpu", torch.float32)
    inputs = _prompts([5, START, *[_TOKENS["video_token_id"]] * 8, END, 6])
    inputs |= {"pixel_values_videos": torch.randn(32, 3 * 2 * 2 * 2), "video_grid_thw": torch.tensor([[2, 4, 4]])}
    options = {"max_new_tokens": 8, "do_sample": False}
    inputs["video_second_per_grid"] = torch.tensor([1.0])
    assert torch.equal(tm.generate(model, inputs, 8), model.generate(**inputs, **options, disable_compile=True))
    inputs["video_second_per_grid"] = torch.tensor([0.5])
    with pytest.raises(ValueError, match="prompt 0 ends between two positions"):
        tm.generate(model, inputs, 8)
    assert torch.equal(model.generate(**inputs, **options), model.generate(**inputs, **options, disable_compile=True))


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


def test_images_that_take_other_experts_are_refused():
    model = floats("ernie4_5_vl_moe")
    model.config.image_token_id = IMAGE
    model.model.get_image_features = lambda *args, **kwargs: mock.Mock(pooler_output=[torch.randn(4, 128)])
    inputs = _prompts([5, *[IMAGE] * 4, 6])
    inputs |= dict.fromkeys(("mm_token_type_ids", "moe_mm_token_type_ids"), (inputs["input_ids"] == IMAGE).int())
    inputs |= {"pixel_values": torch.randn(16, 8), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    with pytest.raises(ValueError, match="its images take experts of their own"):
        tm.generate(model, inputs, 3)
    text = _prompts([5, 6]) | dict.fromkeys(("mm_token_type_ids", "moe_mm_token_type_ids"), torch.zeros(1, 2).int())
    assert torch.equal(tm.generate(model, text, 3), tm.generate(model, [[5, 6]], 3))


def test_a_processors_lists_and_arrays():
    model, inputs = with_images("qwen3_vl_moe", "cpu", torch.float32)
    plain = {name: inputs[name].numpy() for name in ("pixel_values", "image_grid_thw")}
    for name in ("input_ids", "mm_token_type_ids"):
        plain[name] = [
            row[mask == 1].tolist() for row, mask in zip(inputs[name], inputs["attention_mask"], strict=True)
        ]
    want = model.generate(**inputs, max_new_tokens=4, disable_compile=True)
    assert torch.equal(tm.generate(model, plain, 4, pad_token_id=0), want)


def test_another_threads_pass_while_the_images_are_embedded():
    model, inputs = with_images("qwen3_vl_moe", "cpu", torch.float32)
    want = tm.generate(model, inputs, 3)
    text = torch.tensor([[5, 6, 7]])
    embed = type(model.model.visual).forward
    others = []

    def embed_after_another_pass(*args, **kwargs):
        with ThreadPoolExecutor(1) as pool:
            others.append(pool.submit(model, input_ids=text).result().logits)
        return embed(*args, **kwargs)

    with mock.patch.object(type(model.model.visual), "forward", embed_after_another_pass):
        assert torch.equal(tm.generate(model, inputs, 3), want)
    torch.testing.assert_close(others[0], model(input_ids=text).logits)
