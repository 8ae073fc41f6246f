"""Times `train_gpt tokenize` against `tokenizers` and `tiktoken`, with GPT-2's tokenizer on all cores.

Our time is the whole command: loading the tokenizer, reading JSON Lines, and writing shards to disk. The peers get
their tokenizer and the documents in memory, and their best of threads and forked processes counts. All three must
give the same number of tokens, and each time is the median of three. Prints one JSON line for each input, and for
the installed Python sources if none is given.
"""

import argparse
import json
import multiprocessing
import os
import resource
import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import tiktoken
from huggingface_hub import hf_hub_download
from tiktoken_ext.openai_public import r50k_pat_str
from tokenizers import Tokenizer, pre_tokenizers

BINARY = Path(__file__).resolve().parents[2] / "train_gpt"
CORES = len(os.sched_getaffinity(0))


def read_documents(path: Path, megabytes: int) -> list[str]:
    """A folder's Python files, or a text file in parts of about 8,000 characters."""
    if path.is_file():
        text = path.read_text()[: megabytes * 10**6]
        return [text[at : at + 8000] for at in range(0, len(text), 8000)]
    documents, size = [], 0
    for file in sorted(path.rglob("*.py")):
        documents.append(file.read_text(errors="replace"))
        if (size := size + len(documents[-1])) >= megabytes * 10**6:
            break
    return documents


def as_tiktoken(tokenizer: Tokenizer) -> tiktoken.Encoding:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())  # the bytes that spell themselves, then the others
    visible = [ord(character) for character in alphabet if ord(character) < 256]
    byte_of = dict(zip(alphabet, visible + sorted(set(range(256)) - set(visible)), strict=True))
    ranks = {bytes(map(byte_of.__getitem__, token)): rank for token, rank in tokenizer.get_vocab().items()}
    return tiktoken.Encoding("gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={})


def in_processes(count_tokens: Callable[[str], int], documents: list[str]) -> int:
    context = multiprocessing.get_context("fork")
    counts = context.SimpleQueue()
    workers = [
        context.Process(target=lambda first: counts.put(sum(map(count_tokens, documents[first::CORES]))), args=[first])
        for first in range(CORES)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    return sum(counts.get() for _ in workers)


def clocks() -> tuple[float, float]:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return time.perf_counter(), sum(usage.ru_utime + usage.ru_stime for usage in usages)


def compare(tokenizer_file: str, documents: list[str], folder: Path) -> dict[str, object]:
    tokenizer = Tokenizer.from_file(tokenizer_file)
    tokenizer.encode_special_tokens = True
    encoding = as_tiktoken(tokenizer)
    (folder / "in.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
    os.sync()

    def ours() -> int:
        out = Path(tempfile.mkdtemp(dir=folder))
        line = [str(BINARY), "tokenize", "--tokenizer", tokenizer_file, "--out", str(out), str(folder / "in.jsonl")]
        subprocess.run(line, check=True, capture_output=True)
        return sum((shard.stat().st_size - 1024) // 2 for shard in out.iterdir()) - len(documents)

    runs: dict[str, Callable[[], int]] = {
        "train_gpt": ours,
        "tiktoken_processes": lambda: in_processes(lambda text: len(encoding.encode_ordinary(text)), documents),
        "tiktoken_threads": lambda: sum(map(len, encoding.encode_ordinary_batch(documents, num_threads=CORES))),
        "tokenizers": lambda: sum(map(len, tokenizer.encode_batch_fast(documents))),
    }
    megabytes = sum(len(text.encode()) for text in documents) / 1e6
    speeds, cpu_speeds, counts = {}, {}, {}
    for name, run in runs.items():
        laps = []
        for _ in range(3):
            before = clocks()
            counts[name] = run()
            laps.append([end - start for start, end in zip(before, clocks(), strict=True)])
        speeds[name], cpu_speeds[name] = (round(megabytes / seconds, 1) for seconds in sorted(laps)[1])
    assert len(set(counts.values())) == 1, f"the token counts differ: {counts}"

    def ratio(by_name: dict[str, float]) -> float:
        return round(by_name["train_gpt"] / max(by_name[name] for name in by_name if name != "train_gpt"), 2)

    return {"mb": round(megabytes), "mb_per_s": speeds, "ratio": ratio(speeds), "ratio_by_cpu_time": ratio(cpu_speeds)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("inputs", nargs="*", type=Path, help="text files, or folders of Python sources")
    parser.add_argument("--megabytes", type=int, default=100, help="the most to read of each")
    parser.add_argument("--tokenizer", help="a tokenizer.json with GPT-2's pipeline (default: GPT-2's own)")
    args = parser.parse_args()
    tokenizer_file = args.tokenizer or hf_hub_download("openai-community/gpt2", "tokenizer.json")
    for path in args.inputs or [Path(sysconfig.get_path("purelib"))]:
        with tempfile.TemporaryDirectory() as folder:
            result = compare(tokenizer_file, read_documents(path, args.megabytes), Path(folder))
        print(json.dumps({"input": path.name, "cores": CORES} | result), flush=True)


if __name__ == "__main__":
    main()
