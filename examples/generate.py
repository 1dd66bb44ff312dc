"""Quantizes a Mixture-of-Experts model and generates text with it, on the GPU if there is one."""

import argparse
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GraniteMoeConfig, TextStreamer

import torch_marlin as tm


def tiny_model(dtype: torch.dtype) -> Any:
    """Random weights, over the 256 bytes."""
    sizes = {"hidden_size": 256, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    return AutoModelForCausalLM.from_config(GraniteMoeConfig(vocab_size=256, eos_token_id=None, **sizes), dtype=dtype)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a Hub name or a folder")
    parser.add_argument("--tiny", action="store_true", help="use a tiny random model, with no download")
    parser.add_argument("--prompt", default="Explain what a mixture-of-experts model is.")
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate")
    parser.add_argument("--format", default="int4", choices=["int4", "int8", "fp8", "mxfp4", "nvfp4", "mxfp8"])
    parser.add_argument("--group-size", type=int, help="default: the format's usual one")
    args = parser.parse_args()
    if args.tokens < 1 or not args.prompt:
        parser.error("--tokens must be at least 1, and --prompt must not be empty")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if args.tiny:
        model, streamer = tiny_model(torch.bfloat16).eval(), None
        input_ids = torch.tensor([list(args.prompt.encode())])
    else:
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
        streamer = TextStreamer(
            tokenizer, skip_prompt=True, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        if tokenizer.chat_template:
            chat = [{"role": "user", "content": args.prompt}]
            input_ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")[
                "input_ids"
            ]
        else:
            input_ids = tokenizer(args.prompt, return_tensors="pt")["input_ids"]

    before = model.get_memory_footprint()
    tm.quantize_model(model, args.format, args.group_size, device=device)
    print(f"{before / 1e6:.0f} MB -> {model.get_memory_footprint() / 1e6:.0f} MB")
    if device == "cpu":
        model.float()  # most CPUs are slow in bfloat16
    tm.warm_up(model)

    start = time.perf_counter()
    input_ids = input_ids.to(device)
    options = {"max_new_tokens": args.tokens, "do_sample": False, "streamer": streamer}
    new = model.generate(input_ids, attention_mask=torch.ones_like(input_ids), **options)[
        0, input_ids.shape[1] :
    ].tolist()
    if args.tiny:
        print(bytes(new))
    print(f"{len(new)} tokens in {time.perf_counter() - start:.1f} s on {device}")


if __name__ == "__main__":
    main()
