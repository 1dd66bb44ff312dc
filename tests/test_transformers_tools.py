"""Loading and using a model through transformers' own entry points."""

import copy as copying
import pickle

import pytest
import torch
import transformers
from encoders import (
    layers,
)
from families import IDS
from test_checkpoints import DATA, NAMES, assert_expected, assert_same_bits, load

from torch_marlin.integrations.transformers import MarlinConfig, enable


@pytest.mark.parametrize("name", NAMES)
def test_through_transformers(device, name):
    before = dict(transformers.quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING)
    with enable():
        options = {"device_map": device, "dtype": torch.float32 if device == "cpu" else torch.bfloat16}
        model = transformers.AutoModelForCausalLM.from_pretrained(DATA / name, **options)
    assert before == transformers.quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING
    assert layers(model)
    assert_expected(model, name, device)


def test_options_for_a_quantized_checkpoint_and_copies_of_it():
    with enable(), pytest.warns(UserWarning, match="quantization_config"):
        config = MarlinConfig(batch_invariant=True)
        model = transformers.AutoModelForCausalLM.from_pretrained(DATA / NAMES[0], quantization_config=config)
    for each in (model, copying.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert layers(each)[0].batch_invariant and "torch_marlin" in repr(each.config)


def test_transformers_own_parallelism_is_refused():
    config = transformers.AutoConfig.from_pretrained(DATA / NAMES[0])
    config.distributed_config = {"tp_size": 2}
    with enable(), pytest.raises(ValueError, match="give torch_marlin.from_pretrained a mesh"):
        transformers.AutoModelForCausalLM.from_pretrained(DATA / NAMES[0], config=config)


def test_pipeline_and_continuous_batching():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({str(number): number for number in range(128)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    model = load(DATA / "qwen3moe-gptq-int4")
    want = model.generate(IDS[:1, :3], max_new_tokens=4, do_sample=False, eos_token_id=None)[0, 3:].tolist()
    pipe = transformers.pipeline(
        "text-generation", model, tokenizer=transformers.PreTrainedTokenizerFast(tokenizer_object=words), device="cpu"
    )
    assert pipe("3 4 5", max_new_tokens=4, do_sample=False, return_tensors=True)[0]["generated_token_ids"][3:] == want
    config = transformers.GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=32)
    results = model.generate_batch([[3, 4, 5]], config, continuous_batching_config=batching, progress_bar=False)
    assert [each.generated_tokens for each in results.values()] == [want]


def test_trainer_trains_the_floats_and_saves(tmp_path):
    with enable():
        model = transformers.AutoModelForCausalLM.from_pretrained(DATA / "qwen3moe-gptq-int4", dtype=torch.float32)
    before = model.lm_head.weight.clone()
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=2, save_steps=2, use_cpu=True, report_to=[], disable_tqdm=True
    )
    transformers.Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in IDS]).train()
    assert not torch.equal(model.lm_head.weight, before)
    assert_same_bits(model, load(tmp_path / "checkpoint-2"))
