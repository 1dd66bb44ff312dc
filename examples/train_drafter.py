"""Trains a small DSpark drafter on a model's own answers, and measures it on questions about other subjects.

python examples/train_drafter.py FOLDER
"""

import argparse
import json
import random
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import binary_cross_entropy, cross_entropy, pad, scaled_dot_product_attention, silu
from transformers import AutoTokenizer

import torch_marlin as tm

QUESTIONS = ["What are {}?", "Why are {} important?", "Tell me a fact about {}.", "Describe {} to a child."]
QUESTIONS += ["What is the history of {}?", "How can I learn more about {}?"]
SUBJECTS = """
    airports ants apples banks batteries beaches bees bicycles birds boats books bridges cameras candles cars castles
    cats cells cities clocks clouds coins comets computers cows deserts dinosaurs doctors dogs dolphins dreams drums
    earthquakes eggs elections elephants engines factories farms festivals films flowers forests fossils frogs galaxies
    games gardens genes glaciers guitars horses hospitals hurricanes insects islands lakes languages lasers laws
    libraries lions magnets maps markets metals mirrors mountains muscles museums mushrooms newspapers numbers oceans
    owls paintings parks penguins pianos planets poems potatoes pyramids radios rainbows rivers roads robots rockets
    satellites schools seasons sharks shoes snakes songs spiders stars taxes teachers telephones telescopes theatres
    tides tigers trains trees turtles vaccines viruses vitamins volcanoes whales windmills wolves
"""
OTHER_KINDS = ["Write a Python function that reverses a list.", "Write an email that asks my boss for a day off."]
OTHER_KINDS += ["A pen costs 3 dollars. What do 14 pens cost?", "Write a short story that starts on a rainy night."]
ANSWER_TOKENS = 48
ROPE_THETA = 10000.0
TEXTS_PER_STEP = 4


class Text(NamedTuple):
    ids: Tensor  # [tokens], a prompt and its answer
    taps: Tensor  # [tokens, tapped layers * hidden]
    anchors: Tensor  # the positions of the answer's tokens that a whole block follows


def dspark_config(model: Any, draft_vocab_size: int) -> dict[str, Any]:
    layers = model.config.num_hidden_layers
    return {
        "architectures": ["DSparkDraftModel"],
        "vocab_size": model.config.vocab_size,
        "draft_vocab_size": draft_vocab_size,
        "hidden_size": model.config.hidden_size,
        "intermediate_size": 2 * model.config.hidden_size,
        "num_hidden_layers": 1,
        "num_attention_heads": 8,
        "head_dim": 64,
        "rope_theta": ROPE_THETA,
        "block_size": 3,
        "mask_token_id": 0,
        "target_layer_ids": [layers // 3, 2 * layers // 3, layers - 2],
        "markov_rank": 64,
        "markov_head_type": "vanilla",
        "enable_confidence_head": True,
    }


@torch.no_grad()
def new_drafter(model: Any, config: dict[str, Any], tokens: Tensor) -> Any:
    """Its head has only these tokens, and starts as the model's rows for them."""
    drafter: Any = tm.Drafter(config).to(model.device)
    drafter.d2t.copy_(tokens - torch.arange(len(tokens), device=tokens.device))
    drafter.lm_head.weight.copy_(model.get_output_embeddings().weight[tokens])
    drafter.markov_head.markov_w1.weight.normal_(std=0.02)
    return drafter


@torch.no_grad()
def tapped_text(model: Any, drafter: Any, ids: Tensor, prompt_length: int) -> Text:
    streams = model.base_model(ids[None], output_hidden_states=True).hidden_states  # the embedding comes first
    taps = torch.cat([streams[layer + 1][0] for layer in drafter.target_layer_ids], 1)
    return Text(ids, taps, torch.arange(prompt_length, len(ids) - drafter.slots, device=ids.device))


def rotated(x: Tensor, positions: Tensor) -> Tensor:
    """x: [heads, tokens, width]."""
    first, second = x.chunk(2, -1)
    angles = positions[:, None] * ROPE_THETA ** -(torch.arange(first.shape[2], device=x.device) / first.shape[2])
    return torch.cat((first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()), -1)


def draft_blocks(drafter: Any, table: Tensor, text: Text) -> tuple[Tensor, Tensor]:
    """What `tm.generate` drafts with, but with gradients and from all anchors at once, had each draft been right.

    Returns the logits [anchors, drafts, draft vocabulary] and the confidence [anchors, drafts].
    """
    blocks = text.anchors[:, None] + torch.arange(drafter.slots, device=table.device)
    positions = blocks.flatten()
    earlier = torch.arange(len(text.ids), device=table.device)
    # A row sees the model's streams before its anchor, and all the rows of its own block.
    anchors = text.anchors.repeat_interleave(drafter.slots)
    mask = torch.cat((earlier < anchors[:, None], anchors == anchors[:, None]), 1)

    context = drafter.hidden_norm(drafter.fc(text.taps))
    x = table[pad(text.ids[text.anchors, None], (0, drafter.slots - 1), value=0).flatten()]  # 0 is the mask token
    for layer in drafter.layers:
        attention = layer.self_attn
        rows = layer.input_layernorm(x)
        seen = torch.cat((context, rows))
        projected = (attention.q_proj(rows), attention.k_proj(seen), attention.v_proj(seen))
        q, k, v = (each.unflatten(1, (-1, len(attention.q_norm.weight))).transpose(0, 1) for each in projected)
        q = rotated(attention.q_norm(q), positions)
        k = rotated(attention.k_norm(k), torch.cat((earlier, positions)))
        x = x + attention.o_proj(scaled_dot_product_attention(q, k, v, mask).transpose(0, 1).flatten(1))
        rows = layer.post_attention_layernorm(x)
        x = x + layer.mlp.down_proj(silu(layer.mlp.gate_proj(rows)) * layer.mlp.up_proj(rows))
    hidden = drafter.norm(x).unflatten(0, blocks.shape)
    markov = drafter.markov_head
    logits = drafter.lm_head(hidden) + markov.markov_w2(markov.markov_w1(text.ids[blocks]))
    return logits, drafter.confidence_head(hidden.detach())


def train(drafter: Any, table: Tensor, texts: list[Text], tokens: Tensor, epochs: int) -> None:
    columns = torch.full((len(table),), -100, device=table.device)  # the loss ignores tokens that the head lacks
    columns[tokens] = torch.arange(len(tokens), device=table.device)
    starts = range(0, len(texts), TEXTS_PER_STEP)
    optimizer = torch.optim.AdamW(drafter.parameters(), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1.5e-3, epochs * len(starts), pct_start=0.1)
    for epoch in range(epochs):
        random.shuffle(texts)
        losses = []
        for start in starts:
            for text in texts[start : start + TEXTS_PER_STEP]:
                logits, confidence = draft_blocks(drafter, table, text)
                labels = columns[text.ids.unfold(0, drafter.slots, 1)[text.anchors + 1]]
                loss = cross_entropy(logits.flatten(0, 1), labels.flatten())
                is_right = (logits.argmax(2) == labels).float()
                is_reached = pad(is_right.cumprod(1), (1, -1), value=1)
                (loss + binary_cross_entropy(confidence, is_right, is_reached)).backward()
                losses.append(loss.detach())
            torch.nn.utils.clip_grad_norm_(drafter.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        print(f"epoch {epoch + 1}: loss {torch.stack(losses).mean():.2f}", flush=True)


def save(drafter: Any, config: dict[str, Any], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    save_file(drafter.state_dict(), folder / "model.safetensors")


def as_prompts(tokenizer: Any, questions: list[str]) -> list[list[int]]:
    system = {"role": "system", "content": "Be helpful."}
    chats = [[system, {"role": "user", "content": question}] for question in questions]
    return list(tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the drafter")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--epochs", type=int, default=4)
    args = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = tm.from_pretrained(args.model, device, torch.float32, progress=False)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    subjects = SUBJECTS.split()
    held_out = subjects[::12]
    seen = [question.format(each) for each in subjects if each not in held_out for question in QUESTIONS]
    unseen = [question.format(each) for each in held_out for question in QUESTIONS]

    prompts = as_prompts(tokenizer, seen)
    answered = tm.generate(model, prompts, ANSWER_TOKENS, pad_token_id=-1, max_concurrent=128)
    answers = answered[:, max(map(len, prompts)) :]
    tokens, counts = answers[answers >= 0].unique(return_counts=True)
    print(f"{len(prompts)} answers of {counts.sum()} tokens, of which {len(tokens)} differ", flush=True)
    config = dspark_config(model, len(tokens))
    drafter = new_drafter(model, config, tokens)
    texts = [tapped_text(model, drafter, row[row >= 0], len(each)) for row, each in zip(answered, prompts, strict=True)]
    table = model.get_input_embeddings().weight.detach()
    train(drafter, table, [text for text in texts if len(text.anchors)], tokens, args.epochs)
    save(drafter, config, args.folder)

    loaded = tm.load_drafter(args.folder, model.device, model.dtype)
    for name, questions in (("unseen subjects", unseen), ("other kinds of request", OTHER_KINDS)):
        prompts = as_prompts(tokenizer, questions)
        _, stats = tm.generate(model, prompts, ANSWER_TOKENS, loaded, draft_tokens=drafter.slots, return_stats=True)
        print(f"{len(prompts)} prompts, {name}: acceptance length {stats.acceptance_length:.2f}")


if __name__ == "__main__":
    main()
