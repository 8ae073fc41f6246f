"""The scripts in data/, on local files in the formats of their sources."""

import json
import keyword
import subprocess
import sys

import pytest
import torch
from conftest import ROOT, evaluate, train_gpt
from text_tools import print_rows, read_shard, write_lines
from transformers import AutoModelForCausalLM


def script(name, *arguments):
    return subprocess.run(
        [sys.executable, ROOT / "data" / name, *arguments], capture_output=True, check=False
    ).returncode


def write_parquet(path, records):
    pyarrow = pytest.importorskip("pyarrow")
    pytest.importorskip("pyarrow.parquet").write_table(pyarrow.Table.from_pylist(records), path)
    return path


def test_tiny_shakespeare(tmp_path):
    (tmp_path / "input.txt").write_text("To be,\n\nor not")
    assert (
        script("tinyshakespeare.py", tmp_path / "input.txt", "--tokenizer=bytes", "--val-tokens=4", "--out", tmp_path)
        == 0
    )
    assert read_shard(tmp_path / "val_000000.bin") == [256, *b"To "]
    assert read_shard(tmp_path / "train_000000.bin") == [*b"be,\n\nor not"]


def test_fineweb_writes_all_or_nothing(tmp_path):
    file = write_parquet(tmp_path / "000.parquet", [{"text": "one", "url": "a"}, {"text": "two", "url": "b"}])
    flags = ["--tokenizer=bytes", "--val-tokens=4", "--out", tmp_path]
    assert script("fineweb.py", file, tmp_path / "missing.parquet", *flags) != 0
    assert not list(tmp_path.glob("*.bin"))
    assert script("fineweb.py", file, *flags) == 0
    assert read_shard(tmp_path / "train_000000.bin") == [256, *b"two"]
    assert script("fineweb.py", file, *flags) != 0


def test_smoltalk_keeps_its_splits_apart(tmp_path):
    chat = {"messages": [{"role": "user", "content": "é"}, {"role": "assistant", "content": "b"}]}
    files = [
        write_parquet(tmp_path / f"{split}-0.parquet", [chat | {"source": "x"}] * count)
        for split, count in [("train", 3), ("test", 1)]
    ]
    assert script("smoltalk.py", *files, "--out", tmp_path) == 0
    assert "3 chats" in print_rows("bytes", 64, tmp_path / "train.jsonl").stderr
    assert json.loads((tmp_path / "test.jsonl").read_text()) == chat


def test_hellaswag_accuracy_is_that_of_transformers(tmp_path):
    train_gpt("--model tiny --device cpu -t 64 -b 4 -x 10 --out", tmp_path / "run", "--train", __file__)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "run/model")

    def loss(context, ending):
        ids = torch.tensor([list(f"{context} {ending}".encode())])
        return model(ids, labels=ids.where(torch.arange(ids.numel()) >= len(context), -100)).loss.item()

    words = keyword.kwlist
    examples = []
    for index in range(10):
        context, endings = " ".join(words[: index + 1]), words[index + 1 : index + 5]
        best = min(range(4), key=[loss(context, ending) for ending in endings].__getitem__)
        examples.append({"ctx": context, "endings": endings, "label": best if index < 7 else (best + 1) % 4})
    file = tmp_path / "hellaswag.bin"
    assert (
        script("hellaswag.py", write_lines(tmp_path / "val.jsonl", examples), "--tokenizer=bytes", "--out", file) == 0
    )
    for source in (file, tmp_path / "val.jsonl"):
        assert evaluate("--device cpu -b 3 --model", tmp_path / "run/model", "--hellaswag", source)["hellaswag"] == 0.7
