"""The tokenizer against Hugging Face's `tokenizers`."""

import json
import random
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import pytest
from conftest import refusal
from text_tools import GPT2, SMOLLM2, SPECIAL_TOKENS, published, random_text, tokenized, write_lines, write_tokenizer
from tokenizers import AddedToken, Tokenizer


def reference(folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.encode_special_tokens = True  # their spellings stay text
    return tokenizer


def expected_ids(folder, texts):
    tokenizer = reference(folder)
    end = min(id for id, token in tokenizer.get_added_tokens_decoder().items() if token.special)
    return [id for text in tokenizer.encode_batch_fast(texts, add_special_tokens=False) for id in [end, *text.ids]]


def assert_same_ids(folder, texts, tmp_path):
    assert tokenized(folder, write_lines(tmp_path / "in.jsonl", [{"text": t} for t in texts])) == expected_ids(
        folder, texts
    )


@pytest.fixture(params=list(SPECIAL_TOKENS))
def family(request, tmp_path):
    return write_tokenizer(tmp_path / "tokenizer", request.param)


def test_random_unicode_gives_the_same_ids(family, tmp_path):
    generator = random.Random(1)
    assert_same_ids(family, [random_text(generator, generator.randrange(30)) for _ in range(5000)], tmp_path)


def test_ids_decode_to_the_text(tmp_path):
    folder = write_tokenizer(tmp_path / "tokenizer", "llama3")
    text = random_text(random.Random(2), 20_000) + "\0"
    ids = tokenized(folder, write_lines(tmp_path / "in.jsonl", [{"text": text}]))
    assert reference(folder).decode(ids[1:]) == text  # which would skip any special token


def test_a_file_cut_into_chunks_gives_the_ids_of_the_whole(family, tmp_path):
    text = "." + random_text(random.Random(3), 400_000).replace("\r", "")
    (tmp_path / "in.txt").write_text(text)
    assert (tmp_path / "in.txt").stat().st_size > 2**20
    assert tokenized(family, tmp_path / "in.txt") == expected_ids(family, [text])


def test_long_pieces_give_the_same_ids(family, tmp_path):
    generator = random.Random(4)
    alphabets = ["a", "abe", " ", " \t\n", ".,(", "中あ", "0123"]
    texts = ["".join(generator.choices(letters, k=size)) for letters in alphabets for size in (31, 32, 128, 129, 9999)]
    assert_same_ids(family, texts, tmp_path)


def test_added_tokens_keep_their_options(tmp_path):
    folder = write_tokenizer(tmp_path / "tokenizer", "qwen")
    tokenizer = reference(folder)
    tokenizer.add_tokens(
        [AddedToken("Z0", lstrip=True), AddedToken("Z1", rstrip=True), AddedToken("Z2", single_word=True)]
    )
    tokenizer.add_tokens([AddedToken("Z1b"), AddedToken("éZ", normalized=True), AddedToken("bZ", normalized=False)])
    tokenizer.save(str(folder / "tokenizer.json"))
    generator = random.Random(5)
    parts = ["Z0", "Z1", "Z2", "Z", "b", " ", "\n", ".", "_", "e\u0301"]
    assert_same_ids(folder, ["".join(generator.choices(parts, k=8)) for _ in range(3000)], tmp_path)


@pytest.mark.parametrize("name", [GPT2, SMOLLM2])
def test_published_tokenizers_give_the_same_ids_on_megabytes(name, tmp_path):
    code = [path.read_text() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-o]*.py"))]
    generator = random.Random(6)
    # Two planes of Unicode, less the blocks with digits newer than Unicode 16.
    characters = [chr(c) for c in range(0x20000) if not 0xD800 <= c < 0xE000 and c >> 4 not in (0x11DE, 0x16FF)]
    scripts = [" a".join(characters[at : at + 500]) for at in range(0, len(characters), 500)]
    texts = [*topics.values(), *code, *scripts, *(random_text(generator, 1000) for _ in range(100))]
    assert sum(map(len, texts)) > 2_000_000
    assert_same_ids(published(name), texts, tmp_path)


def test_a_megabyte_of_one_letter(tmp_path):
    (tmp_path / "in.txt").write_text("a" * 2**20)
    folder = published(GPT2)
    assert tokenized(folder, tmp_path / "in.txt", timeout=30) == expected_ids(folder, ["a" * 2**20])


@pytest.mark.parametrize(
    ("stage", "change", "named"),
    [
        ("model", {"type": "Unigram"}, "Unigram"),
        ("model", {"byte_fallback": True}, "SentencePiece"),
        ("model", {"dropout": 0.1}, "dropout"),
        ("model", {"end_of_word_suffix": "</w>"}, "end_of_word_suffix"),
        ("model", {"merges": [["no", "such"]]}, "outside its vocabulary"),
        ("model", {"vocab": 3}, "not a Hugging Face tokenizer.json"),
        ("normalizer", {"type": "NFKC"}, "NFKC"),
        ("pre_tokenizer", {"type": "Metaspace"}, "Metaspace"),
        ("pre_tokenizer", {"type": "ByteLevel", "add_prefix_space": True}, "add_prefix_space"),
        ("post_processor", {"type": "BertProcessing"}, "BertProcessing"),
    ],
)
def test_other_tokenizers_are_refused_by_name(stage, change, named, tmp_path):
    path = write_tokenizer(tmp_path, "qwen") / "tokenizer.json"
    file = json.loads(path.read_text())
    file[stage] = (file[stage] or {}) | change
    path.write_text(json.dumps(file))
    assert named in refusal("tokenize", "--tokenizer", path, "--out", tmp_path / "out", __file__)


def test_an_unknown_split_pattern_is_refused(tmp_path):
    path = write_tokenizer(tmp_path, "llama3") / "tokenizer.json"
    path.write_text(path.read_text().replace("{1,3}", "{1,4}"))
    assert "{1,4}" in refusal("tokenize", "--tokenizer", path, "--out", tmp_path / "out", __file__)
