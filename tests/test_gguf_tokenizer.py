"""The tokenizer in a GGUF file. The vocabularies here are tiny, so the expected words and ids can be read off them."""

import io
import json
from pathlib import Path

import pytest
import torch

import torch_marlin as tm
from torch_marlin.__main__ import main

gguf = pytest.importorskip("gguf")
transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")
Kind = gguf.TokenType
DATA = Path(__file__).parent / "data" / "gguf"
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
ALPHABET = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


def byte_level(pre="qwen2", letters=ALPHABET, **others):
    words = [*letters, "ab", "bc", "Ġab", "abc"]
    return {
        "model": "gpt2",
        "pre": pre,
        "tokens": [*words, "<s>", "<|im_end|>", "<think>", "[PAD]"],
        "token_type": [Kind.NORMAL] * len(words) + [Kind.CONTROL, Kind.CONTROL, Kind.USER_DEFINED, Kind.UNUSED],
        "merges": ["b c", "a b", "Ġ ab"],
        "bos_token_id": len(words),
        "eos_token_id": len(words) + 1,
    } | others


def sentencepiece(**others):
    scores = {"▁": -9.0, "a": -9.0, "b": -9.0, "c": -9.0, "ab": -2.0, "bc": -1.0, "▁a": -3.0, "▁▁": -1e9, "▁▁▁": -1e9}
    return {
        "model": "llama",
        "tokens": ["<unk>", "<s>", "</s>", *BYTES, *scores],
        "token_type": [Kind.UNKNOWN, Kind.CONTROL, Kind.CONTROL] + [Kind.BYTE] * 256 + [Kind.NORMAL] * len(scores),
        "scores": [0.0] * 259 + list(scores.values()),
    } | others


def gemma():
    ids = {"bos_token_id": 1, "eos_token_id": 2}
    return sentencepiece(model="gemma4", merges=["a b", "b c"], add_space_prefix=False, add_bos_token=False, **ids)


def write(path, vocabulary, family=None, templates=None, **writing):
    """With `family`, the file has that tiny model too."""
    reader = gguf.GGUFReader(DATA / f"{family or 'llama'}.gguf")
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents(), **writing)
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.", "tokenizer.")):
            writer.add_key_value(name, field.contents(), *field.types)
    for name, value in vocabulary.items():
        if value is not None:
            writer.add_key_value(f"tokenizer.ggml.{name}", value, gguf.GGUFValueType.get_type(value))
    writer.add_chat_template(templates or TEMPLATE)
    for tensor in reader.tensors if family else ():
        writer.add_tensor(tensor.name, gguf.dequantize(tensor.data, tensor.tensor_type))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture
def load(tmp_path):
    return lambda vocabulary, **options: tm.load_tokenizer(write(tmp_path / "model.gguf", vocabulary, **options))


def pieces(tokenizer, text):
    return " ".join(tokenizer.convert_ids_to_tokens(tokenizer(text)["input_ids"]))


WORDS = {
    "dbrx glm4 llama-bpe": "getX|'S| |123|4|!\n|/| e|\u0301a中| | b",
    "qwen2 deepseek-r1-qwen": "getX|'S| |1|2|3|4|!\n|/| e|\u0301a中| | b",
    "qwen35": "getX|'S| |1|2|3|4|!\n|/| e\u0301a中| | b",
    "gpt-4o": "get|X'S| |123|4|!\n/| e\u0301a中| | b",
    "tekken": "get|X|'S| |1|2|3|4|!\n/| e\u0301a中| | b",
    "kimi-k2": "get|X'S| |123|4|!\n|/| e\u0301a|中| | b",
    "deepseek-v3": "getX|'S| |123|4|!\n|/| e\u0301a|中| | b",
    "deepseek-llm": "getX|'|S| |1234|!|\n|/| e|\u0301|a|中| | b",
    "deepseek-coder": "getX|'|S| |1|2|3|4|!|\n|/| e|\u0301|a|中| | b",
    "gpt-2": "getX|'|S| 1234|!|\n|/| e|\u0301|a中| | b",
    "refact smollm starcoder": "getX|'|S| |1|2|3|4|!|\n|/| e|\u0301|a中| | b",
}


@pytest.mark.parametrize(("pre", "words"), [(pre, words) for names, words in WORDS.items() for pre in names.split()])
def test_where_each_kind_cuts_words(load, pre, words):
    text = words.replace("|", "")
    cuts = load(byte_level(pre)).backend_tokenizer.pre_tokenizer.pre_tokenize_str(text)
    assert "|".join(text[start:end] for _, (start, end) in cuts) == words


def test_merges_go_by_rank_unless_the_kind_takes_whole_words(load):
    assert pieces(load(byte_level("qwen2")), "abc ab") == "a bc Ġab"
    assert pieces(load(byte_level("glm4")), "abc ab") == "abc Ġab"


def test_sentencepiece_merges_by_score_and_spaces_from_the_left(load):
    tokenizer = load(sentencepiece())
    assert pieces(tokenizer, "abc    é") == "<s> ▁a bc ▁▁▁ ▁ <0xC3> <0xA9>"
    assert tokenizer.decode(tokenizer(" abc é")["input_ids"], skip_special_tokens=True) == " abc é"


@pytest.mark.parametrize(
    ("vocabulary", "want"),
    [
        (sentencepiece(), "<s> ▁a </s> ▁a"),
        (sentencepiece(**{"metaspace.prepend_scheme": "first"}), "<s> ▁a </s> a"),
        (sentencepiece(add_space_prefix=False, add_bos_token=False, add_eos_token=True), "a </s> a </s>"),
        (gemma(), "<s> a </s> a"),
    ],
)
def test_what_precedes_a_text(load, vocabulary, want):
    assert pieces(load(vocabulary), "a</s>a") == want


def test_bos_is_the_files_choice_before_the_kinds(load):
    assert pieces(load(byte_level("llama-bpe")), "a") == "<s> a"
    assert pieces(load(byte_level("llama-bpe", add_bos_token=False)), "a") == "a"
    assert pieces(load(byte_level("qwen2", add_bos_token=True)), "a") == "<s> a"


def test_text_is_composed_for_qwen_and_where_the_file_says_so(load):
    assert pieces(load(byte_level("qwen2")), "e\u0301") == "Ã ©"
    assert pieces(load(byte_level("glm4")), "e\u0301") == "e Ì ģ"
    assert pieces(load(byte_level("glm4", **{"normalizer.nfc": True})), "e\u0301") == "Ã ©"


def test_control_tokens_are_skipped_and_user_defined_ones_shown(load):
    tokenizer = load(byte_level())
    text = "<think>a , [PAD]<|im_end|>"
    assert pieces(tokenizer, text) == "<think> a Ġ , Ġ [ P A D ] <|im_end|>"
    assert tokenizer.decode(tokenizer(text)["input_ids"], skip_special_tokens=True) == "<think>a , [PAD]"


def test_a_letter_given_as_bos_does_not_cut_words(load):
    tokenizer = load(byte_level(bos_token_id=ALPHABET.index("a")))
    assert tokenizer.bos_token is None
    assert pieces(tokenizer, "ab") == "ab"


def test_named_templates(load):
    templates = [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}]
    assert load(byte_level(), templates=templates).chat_template == {"default": "a", "tool_use": "b"}


def test_a_vocabulary_that_the_models_reader_steps_over(load):
    tokenizer = load(byte_level(letters=[*ALPHABET, *(f"word{index}" for index in range(5000))]))
    assert tokenizer("ab<think>")["input_ids"] == [5256, 5262]


@pytest.mark.parametrize(
    ("model_type", "vocabulary"),
    [
        ("mixtral", sentencepiece()),
        ("llama", byte_level("llama-bpe")),
        ("gemma4_text", gemma()),
        ("qwen3_moe", byte_level("qwen2")),
        ("qwen3_5_moe_text", byte_level("qwen35")),
        ("gpt_oss", byte_level("gpt-4o")),
        ("glm4_moe", byte_level("glm4")),
        ("deepseek_v3", byte_level("kimi-k2", add_bos_token=True)),
        ("granitemoe", byte_level("refact")),
    ],
)
def test_a_save_beside_a_config_reloads_the_same(load, tmp_path, model_type, vocabulary):
    """transformers chooses a tokenizer's class by the model's type too, and some classes cut text in their own way."""
    tokenizer = load(vocabulary)
    tokenizer.save_pretrained(tmp_path / "saved")
    (tmp_path / "saved" / "config.json").write_text(json.dumps({"model_type": model_type}))
    again = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
    saved = json.loads(again.backend_tokenizer.to_str())
    built = json.loads(tokenizer.backend_tokenizer.to_str())
    assert saved["pre_tokenizer"] == built["pre_tokenizer"]
    assert (again.bos_token_id, again.eos_token_id) == (tokenizer.bos_token_id, tokenizer.eos_token_id)
    assert again.chat_template == TEMPLATE
    text = "abc  ab<s>a<think> e\u0301"
    ids = tokenizer(text)["input_ids"]
    assert dict(again(text)) == dict(tokenizer(text))
    assert again.decode(ids, skip_special_tokens=True) == tokenizer.decode(ids, skip_special_tokens=True)


def test_only_the_first_part_is_fetched_from_the_hub(tmp_path, monkeypatch):
    write(tmp_path / "m.gguf", byte_level(), "mixtral", split_max_tensors=10)
    fetched = []

    def download(repository, file, **options):
        fetched.append((repository, file, options))
        return tmp_path / file

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    tokenizer = tm.load_tokenizer("owner/repository/m-00002-of-00003.gguf", revision="v2", padding_side="left")
    assert fetched == [("owner/repository", "m-00001-of-00003.gguf", {"revision": "v2"})]
    assert tokenizer.padding_side == "left"


@pytest.mark.parametrize(
    ("vocabulary", "message"),
    [
        ({}, "model must be one of .* got None"),
        (byte_level(model="t5"), "model must be one of .* got 't5'"),
        (byte_level("falcon"), "pre must be one of .* got 'falcon'.*--tokenizer"),
        (byte_level(None), "pre must be one of .* got None"),
        (byte_level(remove_extra_whitespaces=True), "remove_extra_whitespaces must be off.* got True"),
        (byte_level(add_space_prefix=True), "add_space_prefix must be off.* got True"),
        (byte_level(merges=None), "merges must be a list of strings, got None"),
        (byte_level(merges=["x y"]), "merges must each join two tokens into a third, got 'x y'"),
        (byte_level(token_type=[1]), "token_type must have an item for each of the 264 tokens, got 1"),
        (byte_level(letters=[*ALPHABET, "a"]), "tokens must differ from each other, got 2 times 'a'"),
        (byte_level(eos_token_id=264), "eos_token_id must be the id of one of the 264 tokens, got 264"),
        (byte_level(add_bos_token=True, bos_token_id=None), "bos_token_id must be given"),
        (sentencepiece(scores=[-1000.0] * 268), r"scores must rank the tokens, got only \[-1000.0\]"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(load, vocabulary, message):
    with pytest.raises(ValueError, match=f"model.gguf: tokenizer.ggml.{message}"):
        load(vocabulary)


def test_a_file_cut_off_in_its_vocabulary(tmp_path):
    path = write(tmp_path / "model.gguf", byte_level(letters=[f"word{index}" for index in range(5000)]))
    path.write_bytes(path.read_bytes()[:30_000])
    with pytest.raises(ValueError, match="must be a whole GGUF file"):
        tm.load_tokenizer(path)


@pytest.fixture
def model_file(tmp_path):
    """Its vocabulary fits the tiny model's, and its EOS is not the end of a turn."""
    vocabulary = byte_level(letters=[*"abcĠ"], eos_token_id=8)
    return str(write(tmp_path / "model.gguf", vocabulary, "qwen3_moe"))


def test_chat_stops_at_an_end_of_turn_that_only_its_text_marks(model_file, monkeypatch):
    calls = []

    def generate(*args, **options):
        calls.append((args[1], set(options["stop_tokens"])))
        return torch.tensor(args[1])

    monkeypatch.setattr("torch_marlin._commands.chat.generate", generate)
    monkeypatch.setattr("sys.stdin", io.StringIO("abc ab\n"))
    main(["chat", model_file, "--device", "cpu"])
    assert calls == [([[8, 0, 5, 6, 8]], {8, 9})]


def test_quantize_saves_the_files_tokenizer(model_file, tmp_path):
    out = tmp_path / "out"
    main(["quantize", model_file, str(out), "--device", "cpu", "--group-size", "32", "--no-check"])
    assert pieces(tm.load_tokenizer(out), "abc ab<think>") == "a bc Ġab <think>"


def test_the_server_reads_the_files_tokenizer_and_config(model_file):
    pytest.importorskip("fastapi")
    from torch_marlin.integrations._server import Loader

    loader = Loader(device="cpu")
    model, tokenizer = loader.load_model_and_processor(f"{model_file}@main")
    config, generation_config = loader.load_config(model_file)
    assert pieces(tokenizer, "abc") == "a bc"
    assert config.model_type == model.config.model_type
    assert generation_config.eos_token_id == model.generation_config.eos_token_id == [8, 9]
