"""How much of a fine-tune each way of delivering it keeps: python benchmarks/merging.py [--device cuda].

Granite at int4 takes six steps of LoRA on its experts, on one text. Each model is saved and loaded before it is judged.
"""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer

import torch_marlin as tm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a float model")
parser.add_argument("--device", default="cpu")
parser.add_argument("--steps", type=int, default=6)
parser.add_argument("--rate", type=float, default=2e-4)
args = parser.parse_args()

text = "\n".join(topics.values())[:9000]  # Python's own documentation
ids = torch.tensor([AutoTokenizer.from_pretrained(args.model)(text)["input_ids"][300:364]], device=args.device)


def load(name: str | Path, format: str | None = None, **options: None) -> torch.nn.Module:
    return tm.from_pretrained(name, args.device, torch.bfloat16, format=format, progress=False, **options)


@torch.no_grad()
def loss_of(model: torch.nn.Module) -> float:
    return model(input_ids=ids, labels=ids).loss.item()


def train(model: torch.nn.Module) -> torch.nn.Module:
    torch.manual_seed(0)
    experts = ["experts.gate_up_proj", "experts.down_proj"]
    model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules=[], target_parameters=experts))
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], args.rate)
    for _ in range(args.steps):
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def report(label: str, model: torch.nn.Module) -> None:
    loss = loss_of(model)
    size = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    print(f"| {label} | {size / 1e9:.2f} GB | {loss:.3f} | {(before - loss) / (before - after):.1%} |", flush=True)


def saved_and_loaded(model: torch.nn.Module, folder: Path) -> torch.nn.Module:
    model.save_pretrained(folder)
    return load(folder)


with tempfile.TemporaryDirectory() as scratch:
    adapter, merged, packed = (Path(scratch, name) for name in ("adapter", "merged", "packed"))
    model = load(args.model, "int4")
    before = loss_of(model)
    model = train(model)
    after = loss_of(model)
    model.save_pretrained(adapter)
    print(f"The loss before training is {before:.3f}.\n\n| Model | Size | Loss | Fall kept |\n|---|---|---|---|")
    report("int4 and the adapter", model)
    model = saved_and_loaded(model.merge_and_unload(), merged)
    report("Merged", model)
    for format, options in (("int8", {}), ("int4", {"torch_marlin_merged": None})):
        model = saved_and_loaded(load(merged, format, **options), packed)
        report(f"Merged, then {format}", model)
    model = tm.load_adapter(load(args.model), adapter).merge_and_unload()
    model = saved_and_loaded(tm.quantize_model(model, "int4", progress=False), packed)
    report("Merged into the original floats, then int4", model)
