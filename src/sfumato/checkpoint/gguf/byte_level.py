"""What each value of `tokenizer.ggml.pre` stands for, in a vocabulary of GPT-2's kind."""

from dataclasses import dataclass

from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers

_SPLIT = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


@dataclass(frozen=True)
class ByteLevel:
    pattern: str | None = None  # cuts text before any merge; by default GPT-2's
    single_digits: bool = False
    nfc: bool = False
    ignore_merges: bool = False  # a piece that is in the vocabulary is taken whole
    adds_bos: bool = False
    stops: tuple[str, ...] = ()  # those of the publisher's generation_config.json, of which a GGUF file names one

    def configure(self, tokenizer: Tokenizer) -> None:
        steps: list[pre_tokenizers.PreTokenizer] = []
        if self.single_digits:
            steps.append(pre_tokenizers.Digits(individual_digits=True))
        if self.pattern:
            steps.append(pre_tokenizers.Split(Regex(self.pattern), "isolated"))
        steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not self.pattern))
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps) if len(steps) > 1 else steps[0]
        tokenizer.decoder = decoders.ByteLevel()
        if self.nfc:
            tokenizer.normalizer = normalizers.NFC()


# LLaDA's and Ling's, which llama.cpp has under three names.
_BAILING = ByteLevel(
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+",
    nfc=True,
    stops=("<|endoftext|>", "<|eot_id|>", "<|role_end|>"),
)
PRE_TOKENIZERS = {
    "gpt-2": ByteLevel(),
    "smollm": ByteLevel(single_digits=True),
    "qwen2": ByteLevel(_SPLIT % r"\p{N}", nfc=True, stops=("<|im_end|>", "<|endoftext|>")),
    "llama-bpe": ByteLevel(
        _SPLIT % r"\p{N}{1,3}", ignore_merges=True, adds_bos=True, stops=("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>")
    ),
    **dict.fromkeys(("bailingmoe", "bailingmoe2", "llada-moe"), _BAILING),
}
