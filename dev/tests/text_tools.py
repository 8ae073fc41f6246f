"""Tokenizers to test with, and ways to see what the binary makes of a file."""

import functools
import json
import random
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT, train_gpt
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

GPT2, SMOLLM2 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SPECIAL_TOKENS = {
    "gpt2": ["<|endoftext|>"],
    "smollm": ["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
    "qwen": ["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
    "llama3": ["<|end_of_text|>", "<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"],
}
# Whatever a split rule, the normalizer or an added token treats specially.
FRAGMENTS = [
    *"aabeZ  \t\n\n\r\v0123'.,(_",
    *["'s", "'S", "'ll", "'LL", "'Re", "'ve", "'\u017f", "'d", "   ", "\r\n", "the", " the", "2027"],
    *"\u00a0\u0085\u180e\u2003\u2028\u3000\u200b\ufeff\x1c²½Ⅷ٣éßЖ中あが😀",
    *["e\u0301", "\u0323\u0307", "\u1100\u1161", "\u11a8", "한", "\u212b", "\u0958", "\u0338", "\U00013460"],
    *["<|endoftext|>", "<|im_end|>", "<|eot_id|>", "<think>", "</think>", "<th"],
]


def random_text(generator, fragments):
    return "".join(generator.choices(FRAGMENTS, k=fragments))


@functools.cache
def published(name, weights=False):
    from huggingface_hub import constants, snapshot_download

    # Mirrors may ask for a timeout of years, which overflows the client's poll.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 24 * 3600)
    patterns = ["tokenizer*.json", "*config.json", "special_tokens_map.json"] + ["model.safetensors"] * weights
    try:
        return Path(snapshot_download(name, allow_patterns=patterns))
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")


@functools.cache
def family_json(family):
    """A small tokenizer with a family's pipeline. It is trained without splitting, so that its merges cross every
    kind of boundary, and any wrong split shows in the ids."""
    tokenizer = Tokenizer(models.BPE(ignore_merges=family == "llama3"))
    whole, by_regex = (pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use) for use in (False, True))
    tokenizer.pre_tokenizer, tokenizer.decoder = whole, decoders.ByteLevel()
    generator = random.Random(0)
    trainer = trainers.BpeTrainer(vocab_size=4000, initial_alphabet=whole.alphabet(), show_progress=False)
    tokenizer.train_from_iterator([random_text(generator, 4) for _ in range(30_000)], trainer)
    file = json.loads(tokenizer.to_str())
    if family == "llama3":  # so that some tokens can be reached only by ignore_merges
        file["model"]["merges"] = file["model"]["merges"][:-1000]
    specials = SPECIAL_TOKENS[family]
    for index, special in enumerate(specials):  # training may have learnt their spellings
        if special in file["model"]["vocab"]:
            file["model"]["vocab"][f"unused{index}"] = file["model"]["vocab"].pop(special)
    file["model"]["merges"] = [m for m in file["model"]["merges"] if not {*m, "".join(m)} & {*specials}]
    tokenizer = Tokenizer.from_str(json.dumps(file))
    tokenizer.add_special_tokens(specials)

    pattern = LLAMA3_PATTERN if family == "llama3" else LLAMA3_PATTERN.replace("{1,3}", "")
    steps = {"gpt2": [by_regex], "smollm": [pre_tokenizers.Digits(individual_digits=True), by_regex]}
    split = pre_tokenizers.Split(Regex(pattern), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps.get(family, [split, whole]))
    if family == "qwen":
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("<think>", "</think>")])
    if family == "llama3":
        begin = (specials[1], tokenizer.token_to_id(specials[1]))
        tokenizer.post_processor = processors.TemplateProcessing(single=f"{begin[0]} $A", special_tokens=[begin])
    return tokenizer.to_str()


def write_tokenizer(folder, family, **config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(family_json(family))
    specials = SPECIAL_TOKENS[family]
    names = {"eos_token": specials[-1]} | ({"bos_token": specials[1]} if family == "llama3" else {})
    config = {"tokenizer_class": "PreTrainedTokenizerFast"} | names | config
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read_shard(path):
    magic, _, count = np.fromfile(path, "<i4", 3)
    tokens = np.fromfile(path, {20240520: "<u2", 20240801: "<u4"}[magic], offset=1024)
    assert len(tokens) == count
    return tokens.tolist()


def tokenized(tokenizer, *arguments, **options):
    """All the ids that `train_gpt tokenize` writes."""
    with tempfile.TemporaryDirectory() as out:
        train_gpt("tokenize", "--tokenizer", tokenizer, "--out", out, *arguments, **options)
        return [token for shard in sorted(Path(out).iterdir()) for token in read_shard(shard)]


def print_rows(*arguments):
    line = [ROOT / "build/print_rows", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, check=False)
