"""LoRA on the attention and the experts of Granite at int4, under transformers' Trainer.

python examples/finetune.py [--tiny]
torchrun --nproc-per-node 2 examples/finetune.py
"""

import argparse
import os
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, GraniteMoeConfig, Trainer, TrainingArguments

import torch_marlin as tm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a Hub name or a folder")
parser.add_argument("--tiny", action="store_true", help="a tiny random model, with no download")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--output", default="adapter", help="the folder for the adapter")
args = parser.parse_args()

has_gpu, text = torch.cuda.is_available(), "\n".join(topics.values())  # Python's own documentation
device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if has_gpu else "cpu"
dtype = torch.bfloat16 if has_gpu else torch.float32
if args.tiny:
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    floats = AutoModelForCausalLM.from_config(GraniteMoeConfig(vocab_size=256, **sizes), dtype=dtype)
    model, ids, length = tm.quantize_model(floats, linears=True, device=device), list(text.encode()), 64
else:
    model = tm.from_pretrained(args.model, device, dtype, format="int4", linears=True)
    ids, length = AutoTokenizer.from_pretrained(args.model)(text, verbose=False)["input_ids"], 512

lora = LoraConfig(
    r=16,
    lora_alpha=32,
    target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
    target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    task_type="CAUSAL_LM",
)
model = get_peft_model(model, lora)
settings = TrainingArguments(
    args.output,
    max_steps=args.steps,
    per_device_train_batch_size=2,
    learning_rate=1e-2 if args.tiny else 2e-4,
    gradient_checkpointing=True,
    ddp_find_unused_parameters=False,
    use_cpu=not has_gpu,
    logging_steps=1,
    save_strategy="no",
    report_to="none",
)
pieces = torch.tensor(ids[: len(ids) // length * length]).view(-1, length)
trainer = Trainer(model, settings, train_dataset=[{"input_ids": piece, "labels": piece} for piece in pieces])
trainer.train()
trainer.save_model()
if trainer.is_world_process_zero():
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    print(f"tm.load_adapter(model, {args.output!r}) loads the adapter.")
    print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}")
if torch.distributed.is_initialized():
    torch.distributed.barrier()  # a rank that exits right after a collective can abort
    torch.distributed.destroy_process_group()
