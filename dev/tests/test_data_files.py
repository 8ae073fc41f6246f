"""Data files as people save them, and as failed downloads leave them."""

import gzip
import json
import os
import subprocess

import numpy as np
import pytest
from conftest import command_line, evaluate, read_log, refusal, train_gpt, write_shard
from text_tools import print_rows, read_shard, tokenized, write_lines, write_tokenizer

zstandard = pytest.importorskip("zstandard")

TEXTS = ["First line\n\nsecond é", "Other <|endoftext|> text"]
LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS).encode()
BOM = b"\xef\xbb\xbf"
HTML = b"\n<!DOCTYPE html><html><body>Sign in</body></html>"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
TOKENS = np.arange(1000) * 7 % 257


def byte_ids(*texts):
    return [token for text in texts for token in [256, *text.encode()]]


def write(path, contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(contents)
    return path


def training_refusal(*data):
    return refusal("--model tiny --device cpu -x 1 -t 16 --train", *data)


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("a.jsonl", LINES),
        ("a.JSONL", BOM + LINES.replace(b"\n", b"\r\n\r\n").rstrip()),
        ("a.txt", LINES),
        ("a", b"\n" + LINES),
        ("a.jsonl.gz", gzip.compress(LINES[:30]) + gzip.compress(LINES[30:])),
        ("a.json.zst", zstandard.compress(LINES[:30]) + zstandard.compress(LINES[30:])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_json_lines_however_saved(name, contents, tmp_path):
    path = write(tmp_path / name, contents)
    assert tokenized("bytes", path) == byte_ids(*TEXTS)
    with path.open() as file:
        assert tokenized("bytes", "-", stdin=file) == byte_ids(*TEXTS)


@pytest.mark.parametrize("pack", [bytes, gzip.compress, zstandard.compress])
def test_windows_text_of_many_chunks(pack, tmp_path):
    text = "é\n\n" * 400_000 + "no final newline"
    path = write(tmp_path / "a.txt", pack(BOM + text.replace("\n", "\r\n").encode()))
    assert tokenized("bytes", path) == byte_ids(text)


def test_old_mac_newlines(tmp_path):
    assert tokenized("bytes", write(tmp_path / "a.txt", b"a\r\rb\r\nc\r")) == byte_ids("a\n\nb\nc\n")


def test_a_run_with_no_place_to_cut_loses_nothing(tmp_path):
    text = "é" * 3_000_000
    assert tokenized("bytes", write(tmp_path / "a.txt", text.encode())) == byte_ids(text)
    assert tokenized("bytes", write_lines(tmp_path / "a.jsonl", [{"text": text}])) == byte_ids(text)


def test_a_huge_line_streams_in_bounded_memory(tmp_path):
    line = command_line("tokenize", "--tokenizer bytes --out", tmp_path, "-")
    with subprocess.Popen(line, stdin=subprocess.PIPE, env=os.environ | {"OMP_NUM_THREADS": "2"}) as process:
        peaks_kib = []
        for _ in range(100):
            process.stdin.write(b"one word. " * 150_000)
            with open(f"/proc/{process.pid}/status") as status:
                peaks_kib += [int(row.split()[1]) for row in status if row.startswith("VmHWM")]
    assert process.returncode == 0
    assert peaks_kib[-1] - peaks_kib[0] < 80_000  # the first holds the libraries, which in a CUDA build are large
    shards = sorted(tmp_path.iterdir())
    assert [path.stat().st_size for path in shards] == [1024 + 200_000_000, 1024 + 100_000_002]
    for path in shards:
        path.unlink()


def test_a_linked_folder_is_read_once(tmp_path):
    write(tmp_path / "docs/a.txt", b"here")
    write(tmp_path / "disk/b.txt", b"there")
    for link, target in [("docs/more", "disk"), ("docs/same", "disk"), ("disk/back", "docs")]:
        (tmp_path / link).symlink_to(tmp_path / target)
    assert tokenized("bytes", tmp_path / "docs") == byte_ids("here", "there")


def test_folders_globs_and_named_fields(tmp_path):
    for name in ["b/z.txt", "a.md", ".git/config", "c.txt"]:
        write(tmp_path / "docs" / name, name.encode())
    write(tmp_path / "docs/empty.txt", b"")
    assert tokenized("bytes", tmp_path / "docs") == byte_ids("a.md", "b/z.txt", "c.txt")
    assert tokenized("bytes", tmp_path / "docs/c*", tmp_path / "docs/*.*") == byte_ids("c.txt", "a.md")
    path = write_lines(tmp_path / "code.jsonl", [{"content": "x\r\n", "text": "no"}])
    assert tokenized("bytes", "--text-field content", path) == byte_ids("x\r\n")


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.txt", b"fine\n" * 500_000 + b"caf\xe9\n" * 500_000, "a.txt, line 500001 is not UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "line 1 is not UTF-8"),
        ("a.txt", b"", "no text"),
        ("a.txt", HTML, "HTML page"),
        ("a.txt.gz", gzip.compress(LINES)[:-9], "cut short"),
        ("a.txt.zst", zstandard.compress(LINES)[:-9], "cut short"),
        ("a.jsonl", POINTER, "Git LFS"),
        ("a.jsonl", LINES + b'\n{"text": "cut', "a.jsonl, line 4: the record is not valid JSON"),
        ("a.jsonl", b'{"body": "x"}', '["body"]: name the text with --text-field'),
        ("a.jsonl", b'{"text": null}', "null, not a string"),
        ("a.jsonl", b'{"text": ' + b"[" * 100_000, "levels deep"),
        ("a.json", b'[\n  {"text": "x"}\n]', "jq -c '.[]'"),
        ("a.parquet", b"PAR1", "Parquet"),
        ("a.bin", HTML, "HTML page"),
        ("a.bin", POINTER, "Git LFS"),
        ("a.bin", b"", "empty"),
        ("a.bin", b"odd", "odd size"),
        ("a.bin", TOKENS.astype("<u4").tobytes(), "wider than 16 bits"),
        ("a.bin", np.array([20240326, 3], "<i4").tobytes(), "llm.c model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_named_with_the_cause(name, contents, message, tmp_path):
    error = training_refusal(write(tmp_path / name, contents))
    assert message in error
    assert name in error


def test_every_kind_of_shard_gives_the_same_rows(tmp_path):
    llmq = b"BIN.TOK\n" + np.array([2, 4, len(TOKENS), 257], "<i4").tobytes()
    paths = [
        write_shard(tmp_path / "narrow.bin", TOKENS),
        write_shard(tmp_path / "wide", TOKENS, wide=True),
        write(tmp_path / "nanogpt.bin", TOKENS.astype("<u2").tobytes()),
        write(tmp_path / "llmq.bin", llmq.ljust(1024, b"*") + TOKENS.astype("<i4").tobytes()),
    ]
    for kind in ["uint16", "int32", "int64"]:
        np.save(tmp_path / kind, TOKENS.astype(kind))
        paths.append(tmp_path / f"{kind}.npy")
    for path in paths:
        rows = [json.loads(line) for line in print_rows("bytes", 100, path).stdout.splitlines()]
        assert [row["inputs"] for row in rows] == TOKENS[:900].reshape(9, 100).tolist(), path
        assert [row["targets"] for row in rows] == TOKENS[1:901].reshape(9, 100).tolist(), path


def test_bad_shards(tmp_path):
    whole = write_shard(tmp_path / "a.bin", TOKENS).read_bytes()
    assert "holds 950 of its 1000 tokens" in training_refusal(write(tmp_path / "a.bin", whole[:-100]))
    assert "inside its header" in training_refusal(write(tmp_path / "a.bin", whole[:500]))
    assert "cannot be joined" in training_refusal(write(tmp_path / "a.bin", whole * 2))
    assert "lower --seq" in training_refusal(write_shard(tmp_path / "a.bin", TOKENS[:16]))
    error = training_refusal(write_shard(tmp_path / "a.bin", [*TOKENS, 257]))
    assert "a.bin: the token at position 1000 has id 257" in error
    for array, message in [(TOKENS / 2, "uint16"), (TOKENS.reshape(2, -1), "one-dimensional"), (-TOKENS, "id -7")]:
        np.save(tmp_path / "a.npy", array)
        assert message in training_refusal(tmp_path / "a.npy")
    assert "no file matches" in training_refusal(tmp_path / "*.missing")


def test_tokenize_splits_shards_and_never_overwrites(tmp_path):
    out, text = tmp_path / "out", write(tmp_path / "a.txt", b"x" * 99)
    line = ["tokenize", "--tokenizer bytes --shard-tokens 40 --val-tokens 20 --out", out, text]
    train_gpt(*line)
    shards = {path.name: read_shard(path) for path in out.iterdir()}
    assert shards == {
        "val_000000.bin": byte_ids("x" * 19),
        "train_000000.bin": [120] * 40,
        "train_000001.bin": [120] * 40,
    }
    assert "already holds shards" in refusal(*line)
    assert {path.name: read_shard(path) for path in out.iterdir()} == shards
    assert "both training and validation" in training_refusal(out)


def test_a_failed_tokenize_leaves_no_shard(tmp_path):
    files = write(tmp_path / "a.txt", b"x" * 99), write(tmp_path / "b.txt", b"\xff")
    assert "b.txt" in refusal("tokenize", "--tokenizer bytes --shard-tokens 10 --out", tmp_path / "out", *files)
    assert not list((tmp_path / "out").iterdir())


def test_a_killed_tokenize_leaves_no_shard_and_is_cleared_up(tmp_path):
    out, text = tmp_path / "out", write(tmp_path / "a.txt", b"x")
    flags = ["tokenize", "--tokenizer bytes --shard-tokens 500000 --out", out]
    with subprocess.Popen(command_line(*flags, "-"), stdin=subprocess.PIPE) as process:
        process.stdin.write(b"one word. " * 500_000)
        process.stdin.flush()
        assert "another process" in refusal(*flags, text)
        process.kill()
    assert not list(out.glob("*.bin"))
    train_gpt(*flags, text)
    assert [path.name for path in out.iterdir()] == ["train_000000.bin"]
    write(out / "notes.txt", b"x")
    assert "both shards and other files" in training_refusal(out)


def test_a_large_vocabulary_gets_wide_shards(tmp_path):
    path = write_tokenizer(tmp_path, "gpt2") / "tokenizer.json"
    file = json.loads(path.read_text())
    file["model"]["vocab"]["Z"] = 70_000
    path.write_text(json.dumps(file))
    assert tokenized(path, write(tmp_path / "a.txt", b"Z"))[1:] == [70_000]


def test_text_trains_and_all_of_it_is_evaluated(tmp_path):
    text = write(tmp_path / "a.txt", "é and more\n".encode() * 50)
    result = train_gpt("--model tiny --device cpu -t 16 -b 4 -x 2 --out", tmp_path / "run", "--train", text)
    assert "held out" in result.stderr
    assert read_log(tmp_path / "run", "val_loss")
    scores = evaluate("--device cpu -t 64 --model", tmp_path / "run/model", "--val", text)
    assert scores["tokens"] == 600
    assert scores["bits_per_byte"] == pytest.approx(scores["loss"] / np.log(2))
