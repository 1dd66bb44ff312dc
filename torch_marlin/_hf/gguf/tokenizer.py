"""A GGUF file's tokenizer, built with the tokenizers library from the file's settings.

transformers' own reader chooses by architecture, lacks several of ours, and in 5.17 ignores `tokenizer.ggml.pre`.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from ..._checkpoints.gguf.container import read_settings
from .splits import SPLITS

_PREFIX = "tokenizer.ggml."
_TEMPLATE_KEY = "tokenizer.chat_template"
_NAMED_TEMPLATE = re.compile(r"tokenizer\.chat_template\.(\w+)")
_SPACE = "\u2581"  # SentencePiece's sign for one
_MARKER = re.compile(r"<.+>|\[.+\]")
_MAX_PIECE_LENGTH = 512  # SentencePiece's own limit
_SPECIAL_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN)
_ADDED_TYPES = (*_SPECIAL_TYPES, TokenType.USER_DEFINED)
_ROLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
# These are applied, or change no id. Any other setting must be off.
_KNOWN_KEYS = frozenset(
    {"model", "pre", "tokens", "token_type", "scores", "merges", "add_bos_token", "add_eos_token", "normalizer.nfc"}
    | {"token_type_count", "add_sep_token", "clean_spaces", "suppress_tokens"}
)
_PREFIX_KEYS = ("add_space_prefix", "metaspace.prepend_scheme")


class _Vocabulary:
    """The checked settings under `tokenizer.ggml.`."""

    def __init__(self, settings: Mapping[str, Any], path: Path) -> None:
        self.path = path
        self.settings = {key.removeprefix(_PREFIX): value for key, value in settings.items() if key.startswith(_PREFIX)}
        self.model = self.choice("model", _BUILDERS)
        self._check_keys()
        self.tokens: list[str] = self.list_of("tokens", str)
        self.types: list[int] = self.per_token("token_type", int)
        self.ids = {token: index for index, token in enumerate(self.tokens)}
        if len(self.ids) < len(self.tokens):
            token, count = Counter(self.tokens).most_common(1)[0]
            raise self.error("tokens", "differ from each other", f"{count} times {token!r:.60}")

    def _check_keys(self) -> None:
        for key, value in self.settings.items():
            if key in _KNOWN_KEYS or key.endswith("_token_id") or (self.model == "llama" and key in _PREFIX_KEYS):
                continue
            if value not in (False, "never"):
                raise self.error(key, "be off, since torch_marlin does not apply it", f"{value!r:.60}")

    def error(self, key: str, rule: str, got: str) -> ValueError:
        return ValueError(
            f"{self.path}: {_PREFIX}{key} must {rule}, got {got}. "
            "Take the tokenizer of the model that the file was made from, for chat with --tokenizer"
        )

    def choice(self, key: str, choices: Collection[str]) -> str:
        value = self.settings.get(key)
        if not isinstance(value, str) or value not in choices:
            raise self.error(key, f"be one of {list(choices)}", f"{value!r:.60}")
        return value

    def flag(self, key: str, default: bool) -> bool:
        value = self.settings.get(key, default)
        if not isinstance(value, bool):
            raise self.error(key, "be true or false", f"{value!r:.60}")
        return value

    def list_of(self, key: str, kind: type | tuple[type, ...]) -> list[Any]:
        values = self.settings.get(key)
        if not isinstance(values, list) or not values or not isinstance(values[0], kind):
            items = "strings" if kind is str else "numbers"
            raise self.error(key, f"be a list of {items}", f"{values!r:.60}")
        return values

    def per_token(self, key: str, kind: type | tuple[type, ...]) -> list[Any]:
        values = self.list_of(key, kind)
        if len(values) != len(self.tokens):
            raise self.error(key, f"have an item for each of the {len(self.tokens)} tokens", str(len(values)))
        return values

    def token_for(self, role: str) -> str | None:
        key = f"{role}_token_id"
        index = self.settings.get(key)
        if index is None:
            return None
        if not isinstance(index, int) or not 0 <= index < len(self.tokens):
            raise self.error(key, f"be the id of one of the {len(self.tokens)} tokens", f"{index!r:.60}")
        return self.tokens[index]


@dataclass(frozen=True)
class _Built:
    """A tokenizer of plain text, which has no special tokens yet."""

    tokenizer: Tokenizer
    adds_bos: bool
    composes: bool = False


def _listed_merges(vocabulary: _Vocabulary) -> list[tuple[str, str]]:
    merges = []
    for merge in dict.fromkeys(vocabulary.list_of("merges", str)):  # of two copies, the first has the rank
        left, _, right = merge.partition(" ")
        if not (left in vocabulary.ids and right in vocabulary.ids and left + right in vocabulary.ids):
            raise vocabulary.error("merges", "each join two tokens into a third", f"{merge!r:.60}")
        merges.append((left, right))
    return merges


def _scored_merges(vocabulary: _Vocabulary) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours that make the token with the best score, and of equals the leftmost.

    Runs of spaces share one score. Ranking the longer left side first makes them grow from the left, too.
    """
    scores = vocabulary.per_token("scores", (int, float))
    pieces = {
        token: score
        for token, score, kind in zip(vocabulary.tokens, scores, vocabulary.types, strict=True)
        if kind == TokenType.NORMAL
    }
    if len(distinct := set(pieces.values())) < 2:  # as in a file that was converted without tokenizer.model
        raise vocabulary.error("scores", "rank the tokens", f"only {list(distinct)}")
    merges = []
    for token in pieces:
        if len(token) > _MAX_PIECE_LENGTH:
            raise vocabulary.error("tokens", f"have at most {_MAX_PIECE_LENGTH} characters", str(len(token)))
        for cut in range(1, len(token)):
            if token[:cut] in pieces and token[cut:] in pieces:
                merges.append((token[:cut], token[cut:]))
    return sorted(merges, key=lambda pair: (-pieces[pair[0] + pair[1]], -len(pair[0]), -len(pair[1])))


def _byte_level(vocabulary: _Vocabulary) -> _Built:
    split = SPLITS[vocabulary.choice("pre", SPLITS)]
    tokenizer = Tokenizer(models.BPE(vocabulary.ids, _listed_merges(vocabulary), ignore_merges=split.whole_words))
    cuts = [pre_tokenizers.Split(Regex(expression), "isolated") for expression in split.expressions]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*cuts, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return _Built(tokenizer, adds_bos=vocabulary.flag("add_bos_token", split.adds_bos), composes=split.composes)


def _of_characters(vocabulary: _Vocabulary, merges: list[tuple[str, str]], strips_space: bool) -> Tokenizer:
    """Merges run over the whole text, and a character without a token becomes its bytes."""
    unknown = vocabulary.token_for("unknown")
    tokenizer = Tokenizer(models.BPE(vocabulary.ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", _SPACE)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if strips_space:
        steps.append(decoders.Strip(" ", left=1))
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def _sentencepiece(vocabulary: _Vocabulary) -> _Built:
    vocabulary.settings = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2} | vocabulary.settings
    scheme = None
    adds_space = vocabulary.flag("add_space_prefix", True)
    if adds_space and "metaspace.prepend_scheme" in vocabulary.settings:
        scheme = vocabulary.choice("metaspace.prepend_scheme", ("always", "first", "never"))
    tokenizer = _of_characters(vocabulary, _scored_merges(vocabulary), strips_space=adds_space and scheme != "never")
    if scheme is not None:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prepend_scheme=scheme, split=False)
    elif adds_space:  # at the start, and after each special token
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend(_SPACE), tokenizer.normalizer])
    return _Built(tokenizer, adds_bos=vocabulary.flag("add_bos_token", True))


def _gemma4(vocabulary: _Vocabulary) -> _Built:
    """The model needs its BOS, though early files say otherwise."""
    return _Built(_of_characters(vocabulary, _listed_merges(vocabulary), strips_space=False), adds_bos=True)


_BUILDERS: dict[str, Callable[[_Vocabulary], _Built]] = {
    "gemma4": _gemma4,
    "gpt2": _byte_level,
    "llama": _sentencepiece,
}


def _special_tokens(vocabulary: _Vocabulary) -> dict[str, str]:
    """Some files give a word such as "," the role that their model lacks. As a special token it would cut text."""
    named = {}
    for role, name in _ROLES.items():
        token = vocabulary.token_for(role)
        if token and (vocabulary.types[vocabulary.ids[token]] in _ADDED_TYPES or _MARKER.fullmatch(token)):
            named[name] = token
    return named


def _added_tokens(vocabulary: _Vocabulary, named: Collection[str]) -> list[AddedToken]:
    """They are found in the text before it is cut. Decoding can skip the special ones, but not such as <think>."""
    return [
        AddedToken(token, special=kind in _SPECIAL_TYPES or token in named, normalized=False)
        for token, kind in zip(vocabulary.tokens, vocabulary.types, strict=True)
        if kind in _ADDED_TYPES or token in named
    ]


def _framing(vocabulary: _Vocabulary, adds_bos: bool) -> processors.TemplateProcessing:
    """What `add_special_tokens=True` puts around a text."""
    added = {"bos": adds_bos, "eos": vocabulary.flag("add_eos_token", False)}
    specials = []
    for role in filter(added.get, added):
        token = vocabulary.token_for(role)
        if token is None:
            raise vocabulary.error(f"{role}_token_id", "be given, since each text gets that token", "none")
        specials.append({"id": role, "ids": [vocabulary.ids[token]], "tokens": [token]})
    first = [piece for piece in ("bos", "$A", "eos") if added.get(piece, True)]
    second = [f"{piece}:1" for piece in ("bos", "$B", "eos") if added.get(piece, True)]
    return processors.TemplateProcessing(single=first, pair=first + second, special_tokens=specials)


def _chat_template(settings: Mapping[str, Any]) -> str | dict[str, str] | None:
    named = {match[1]: value for key, value in settings.items() if (match := _NAMED_TEMPLATE.fullmatch(key))}
    if not named:
        return settings.get(_TEMPLATE_KEY)
    if _TEMPLATE_KEY in settings:
        named["default"] = settings[_TEMPLATE_KEY]
    return named


def read_tokenizer(path: Path, options: Mapping[str, Any]) -> Any:
    """path: a whole file, or the first part of one. options: those of transformers' tokenizers."""
    settings = read_settings(path)
    vocabulary = _Vocabulary(settings, path)
    built = _BUILDERS[vocabulary.model](vocabulary)
    tokenizer = built.tokenizer
    if vocabulary.flag("normalizer.nfc", built.composes):
        steps = [normalizers.NFC()]
        if tokenizer.normalizer is not None:
            steps.append(tokenizer.normalizer)
        tokenizer.normalizer = normalizers.Sequence(steps)
    named = _special_tokens(vocabulary)
    tokenizer.add_tokens(_added_tokens(vocabulary, set(named.values())))
    tokenizer.post_processor = _framing(vocabulary, built.adds_bos)
    arguments: dict[str, Any] = {
        "chat_template": _chat_template(settings),
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    if positions := settings.get(f"{settings.get('general.architecture')}.context_length"):
        arguments["model_max_length"] = positions
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **(arguments | named | dict(options)))
