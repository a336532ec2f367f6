"""How byte-level tokenizers split a text into words. A GGUF file only names the rule, in `tokenizer.ggml.pre`."""

from dataclasses import dataclass
from typing import Any

from lockstep.gguf.file import GgufFile

DEEPSEEK_PATTERNS = [
    r"\p{N}{1,3}",
    "[一-龥\u3040-ゟ゠-ヿ]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
]
LLAMA_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN_PATTERN = LLAMA_PATTERN.replace("{1,3}", "")

# DeepSeek's first tokenizers list all letters that have a case, but for these.
_UNLISTED_LETTERS = (
    "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\ua7ff\uab30-\uab68"
    "\U00010570-\U000105bc\U00010d50-\U00010d85\U00016e40-\U00016edf\U0001d400-\U0001dfff"
)
_CHINESE_AND_KOREAN = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_DEEPSEEK_V2_PATTERNS = [
    "[\r\n]",
    rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_UNLISTED_LETTERS}]]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _CHINESE_AND_KOREAN,
]
_DEEPSEEK_CODER_PATTERNS = ["[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CHINESE_AND_KOREAN]


@dataclass(frozen=True)
class SplittingRule:
    patterns: list[str] | None = None  # None is GPT-2's, which the library has built in.
    splits_digits: bool = False
    normalizes: bool = False  # To NFC.
    keeps_whole_words: bool = False  # A word that is in the vocabulary skips the merges.
    adds_bos: bool = False  # Unless the file says.

    @property
    def pre_tokenizer(self) -> dict[str, Any]:
        """As tokenizer.json has it."""
        steps: list[dict[str, Any]] = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in self.patterns or ()
        ]
        if self.splits_digits:
            steps.append({"type": "Digits", "individual_digits": True})
        steps.append(
            {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": not self.patterns}
        )
        return {"type": "Sequence", "pretokenizers": steps}


_RULES = {
    name: rule
    for names, rule in {
        "gpt-2 granite-docling": SplittingRule(),
        "smollm starcoder refact": SplittingRule(splits_digits=True),
        "llama-bpe llama3 llama-v3": SplittingRule([LLAMA_PATTERN], keeps_whole_words=True, adds_bos=True),
        "dbrx smaug-bpe": SplittingRule([LLAMA_PATTERN]),
        "qwen2 deepseek-r1-qwen": SplittingRule([QWEN_PATTERN], normalizes=True),
        "deepseek-v3 joyai-llm": SplittingRule(DEEPSEEK_PATTERNS),
        "deepseek-llm": SplittingRule(_DEEPSEEK_V2_PATTERNS, splits_digits=True),
        "deepseek-coder": SplittingRule(_DEEPSEEK_CODER_PATTERNS, splits_digits=True),
    }.items()
    for name in names.split()
}


def splitting_rule(file: GgufFile) -> SplittingRule:
    name = file.get("tokenizer.ggml.pre", str, "missing")
    if name == "refact" and file.architecture == "granitemoe":
        # The converter's test text cannot tell Granite's rule from Refact's. They differ in spaces before a digit.
        return _RULES["gpt-2"]
    if name not in _RULES:
        raise file.error(
            f"tokenizer.ggml.pre is {name!r:.60}, and the rules that are known are {', '.join(_RULES)}; "
            "--tokenizer-path can name the original model's tokenizer"
        )
    return _RULES[name]
