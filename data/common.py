"""What the data scripts share: downloading, and piping documents into `train_gpt tokenize`."""

import argparse
import contextlib
import json
import shutil
import subprocess
import sys
import urllib.request
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

BINARY = Path(__file__).resolve().parents[1] / "train_gpt"


def parser(description: str | None, out: str, tokenizes: bool = True) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.add_argument("files", nargs="*", type=Path, help="local copies to read, in place of downloading")
    options.add_argument("--out", type=Path, default=Path(out), help=f"default: {out}")
    if tokenizes:
        options.add_argument("--tokenizer", help="a tokenizer.json, its folder, or 'bytes' (default: GPT-2's)")
    return options


def tokenizer_or_gpt2(given: str | None) -> str:
    if given:
        return given
    from huggingface_hub import hf_hub_download

    return hf_hub_download("openai-community/gpt2", "tokenizer.json")


def read_text(files: list[Path], url: str) -> str:
    if files:
        return "".join(file.read_text(encoding="utf-8-sig") for file in files)
    with urllib.request.urlopen(url, timeout=60) as response:
        return response.read().decode()


def hub_files(dataset: str, folder: str, scratch: Path) -> Iterator[Path]:
    """Downloads a data set's Parquet files one at a time, and removes each when the next is asked for."""
    from huggingface_hub import hf_hub_download, list_repo_tree

    names = [entry.path for entry in list_repo_tree(dataset, folder, recursive=True, repo_type="dataset")]
    for name in sorted(name for name in names if name.endswith(".parquet")):
        yield Path(hf_hub_download(dataset, name, repo_type="dataset", local_dir=scratch))
        shutil.rmtree(scratch)


def parquet_records(files: Iterable[Path], field: str) -> Iterator[dict[str, Any]]:
    from pyarrow.parquet import ParquetFile

    for file in files:
        print(f"reading {file}", file=sys.stderr)
        for batch in ParquetFile(file).iter_batches(batch_size=4096, columns=[field]):
            yield from batch.to_pylist()


def tokenize(texts: Iterable[str], tokenizer: str | None, out: Path, val_tokens: int = 0) -> None:
    """Each text becomes one document. Exits if `train_gpt` fails, which has then said why."""
    if not BINARY.exists():
        sys.exit(f"error: {BINARY} does not exist: run make first")
    flags = ["--tokenizer", tokenizer_or_gpt2(tokenizer), "--out", str(out), "--val-tokens", str(val_tokens)]
    process = subprocess.Popen([str(BINARY), "tokenize", *flags, "-"], stdin=subprocess.PIPE)
    assert process.stdin
    with contextlib.suppress(BrokenPipeError), process.stdin as pipe:
        try:
            for text in texts:
                pipe.write(json.dumps({"text": text}).encode() + b"\n")
        except BrokenPipeError:
            raise
        except BaseException:
            pipe.write(b"{\n")  # no record, so that a broken download is not taken for the whole corpus
            raise
    if process.wait():
        sys.exit(process.returncode)
