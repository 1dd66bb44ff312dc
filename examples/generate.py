"""Quantizes a Mixture-of-Experts model and answers a question with it, on the GPU if there is one."""

import argparse
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GraniteMoeConfig, TextStreamer

import torch_marlin as tm


def tiny_model() -> Any:
    """Random weights, over the 256 bytes. It has no stop token."""
    sizes = {"hidden_size": 256, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = GraniteMoeConfig(vocab_size=256, eos_token_id=None, **sizes)
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def encode(tokenizer: Any, text: str) -> list[int]:
    if not tokenizer.chat_template:
        return tokenizer(text)["input_ids"]
    chat = [{"role": "user", "content": text}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a Hub name or a folder")
    parser.add_argument("--tiny", action="store_true", help="use a tiny random model, with no download")
    parser.add_argument("--prompt", default="In two sentences, what is a mixture-of-experts model?")
    parser.add_argument("--tokens", type=int, help="the most to generate; default: 1024, or 32 with --tiny")
    parser.add_argument("--format", default="int4", choices=["int4", "int8", "fp8", "mxfp4", "nvfp4", "mxfp8"])
    parser.add_argument("--group-size", type=int, help="default: the format's usual one")
    args = parser.parse_args()
    if args.tokens is None:
        args.tokens = 32 if args.tiny else 1024
    if args.tokens < 1 or not args.prompt:
        parser.error("--tokens must be at least 1, and --prompt must not be empty")

    if args.tiny:
        model = tiny_model()
        prompt = list(args.prompt.encode())
        streamer = None
    else:
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
        prompt = encode(tokenizer, args.prompt)
        decoding = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        streamer = TextStreamer(tokenizer, skip_prompt=True, **decoding)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    before = model.get_memory_footprint()
    tm.quantize_model(model, args.format, args.group_size, device=device)
    print(f"{before / 1e6:.0f} MB -> {model.get_memory_footprint() / 1e6:.0f} MB")
    tm.generate(model, [prompt], max_new_tokens=2)  # builds the kernels, so that the time below leaves that out

    start = time.perf_counter()
    tokens, stats = tm.generate(model, [prompt], args.tokens, streamer=streamer, return_stats=True)
    new = tokens[0, len(prompt) :].tolist()
    seconds = time.perf_counter() - start
    if args.tiny:
        print(bytes(new))
    elif len(new) == args.tokens:
        print("The answer reached the limit; raise it with --tokens.")
    print(f"{len(new)} tokens in {seconds:.1f} s on {device}, on the {stats.path} path")


if __name__ == "__main__":
    main()
