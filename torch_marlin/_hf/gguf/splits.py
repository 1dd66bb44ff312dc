"""How each `tokenizer.ggml.pre` cuts text into words, within which byte-level BPE merges.

The names and expressions are those of llama.cpp's src/llama-vocab.cpp and src/unicode.cpp (MIT licence). Where it
approximates a model's expression (gpt-4o, tekken, kimi-k2), this is the model's own, which llama.cpp quotes.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Split:
    expressions: tuple[str, ...]  # each cuts the pieces that the one before it left
    whole_words: bool = False  # a word that is a token is taken as it is, whatever the merges would make of it
    adds_bos: bool = False  # where the file does not say
    composes: bool = False  # to Unicode's NFC, as the model's own tokenizer does and llama.cpp does not


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_SIGNS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_SIGNS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"


def _any_of(*choices: str) -> str:
    return "|".join(choices)


def _cased_word(ending: str = "", within: str = "") -> str:
    """A capital after a small letter starts a new word."""
    upper = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}" + within + "]"
    lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}" + within + "]"
    return _any_of(f"{_LEAD}{upper}*{lower}+{ending}", f"{_LEAD}{upper}+{lower}*{ending}")


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = _any_of(_CONTRACTION, _LEAD + r"\p{L}+", _THREE_DIGITS, _SIGNS, _SPACES)
_QWEN2 = _any_of(_CONTRACTION, _LEAD + r"\p{L}+", _DIGIT, _SIGNS, _SPACES)
_QWEN35 = _any_of(_CONTRACTION, _LEAD + r"[\p{L}\p{M}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES)
_GPT4O = _any_of(_cased_word(f"{_CONTRACTION}?"), _THREE_DIGITS, _SIGNS_AND_SLASHES, _SPACES)
_TEKKEN = _any_of(_cased_word(), _DIGIT, _SIGNS_AND_SLASHES, _SPACES)
_KIMI = _any_of(r"\p{Han}+", _cased_word(f"{_CONTRACTION}?", r"&&[^\p{Han}]"), _THREE_DIGITS, _SIGNS, _SPACES)

_DEEPSEEK_LETTERS = (
    "A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376\u0377"
    "\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-\u0556"
    "\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a"
    "\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4"
    "\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f"
    "\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b"
    "\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a"
    "\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2"
    "\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_DEEPSEEK_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?[{_DEEPSEEK_LETTERS}]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _DEEPSEEK_CJK,
    r"\p{N}+",
)
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, _DIGIT)
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    _any_of(
        r"[!-/:-@\[-`{-~][A-Za-z]+",
        r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
        r" ?[\p{P}\p{S}]+[\r\n]*",
        _SPACES,
    ),
)

SPLITS = {
    "dbrx": Split((_LLAMA3,)),  # Granite 4
    "deepseek-coder": Split(_DEEPSEEK_CODER),
    "deepseek-llm": Split(_DEEPSEEK_LLM),  # DeepSeek-V2
    "deepseek-r1-qwen": Split((_QWEN2,)),
    "deepseek-v3": Split(_DEEPSEEK_V3),
    "glm4": Split((_LLAMA3,), whole_words=True),
    "gpt-2": Split((_GPT2,)),
    "gpt-4o": Split((_GPT4O,)),  # gpt-oss
    "kimi-k2": Split((_KIMI,)),
    "llama-bpe": Split((_LLAMA3,), whole_words=True, adds_bos=True),
    "qwen2": Split((_QWEN2,), composes=True),  # Qwen3
    "qwen35": Split((_QWEN35,), composes=True),
    "refact": Split((_DIGIT, _GPT2)),  # Granite 3
    "smollm": Split((_DIGIT, _GPT2)),
    "starcoder": Split((_DIGIT, _GPT2)),
    "tekken": Split((_TEKKEN,), whole_words=True, adds_bos=True),
}
