"""Hugging Face folders with published shapes and random weights, for comparisons that need no download."""

import itertools
import string
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

BINARY = Path(__file__).resolve().parents[2] / "train_gpt"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

QWEN3 = {"model_type": "qwen3", "tie_word_embeddings": True, "num_attention_heads": 16, "num_key_value_heads": 8}
SHAPES: dict[str, dict] = {
    "gpt2-124m": {"model_type": "gpt2"},
    "qwen3-0.6b": QWEN3 | {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28},
    "tiny": QWEN3
    | {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "head_dim": 16, "vocab_size": 1000},
}


def word_tokenizer(size: int) -> tuple[Tokenizer, list[str]]:
    """A ChatML tokenizer whose other tokens are each a space and four letters, and those words."""
    specials, markup = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"], ["user", "assistant", "Ċ"]
    letters = itertools.product(string.ascii_lowercase, repeat=4)
    words = ["".join(word) for word in itertools.islice(letters, size - len(specials) - len(markup))]
    vocabulary = {token: index for index, token in enumerate([*markup, *("Ġ" + word for word in words)])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(specials)
    return tokenizer, [" " + word for word in words]


def write_model(shape: str, folder: Path) -> tuple[PreTrainedModel, Tokenizer, list[str]]:
    """Saves a BF16 model, which stays on the device, with a word tokenizer."""
    config = AutoConfig.for_model(**SHAPES[shape])
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa")
    model.save_pretrained(folder)
    tokenizer, words = word_tokenizer(config.vocab_size)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    return model, tokenizer, words
