"""HellaSwag's validation set (Zellers et al., 2019; MIT licence) in llm.c's format, for --hellaswag."""

import json
import struct
import sys
import tempfile
from array import array
from pathlib import Path

import common

URL = "https://raw.githubusercontent.com/rowanz/hellaswag/master/data/hellaswag_val.jsonl"
HEADER_BYTES = 1024


def encode(texts: list[str], tokenizer: str | None) -> list[list[int]]:
    with tempfile.TemporaryDirectory() as folder:
        common.tokenize(texts, tokenizer, Path(folder))
        shard = (Path(folder) / "train_000000.bin").read_bytes()
    if struct.unpack_from("<i", shard)[0] != 20240520:
        sys.exit("error: llm.c's HellaSwag file holds 16-bit ids: use a tokenizer of at most 65,536 tokens")
    ids = array("H", shard[HEADER_BYTES:])
    documents: list[list[int]] = []
    for token in ids:
        if token == ids[0]:  # end-of-text
            documents.append([])
        else:
            documents[-1].append(token)
    return documents


def main() -> None:
    arguments = common.parser(__doc__, "shards/hellaswag_val.bin").parse_args()
    if arguments.out.exists():
        sys.exit(f"error: {arguments.out} exists: remove it, or choose another --out")
    examples = [json.loads(line) for line in common.read_text(arguments.files, URL).split("\n") if line.strip()]
    texts = [text for example in examples for text in (example["ctx"], *(" " + end for end in example["endings"]))]
    documents = encode(texts, arguments.tokenizer)

    records = []
    for index, example in enumerate(examples):
        body = [word for tokens in documents[5 * index : 5 * index + 5] for word in (len(tokens), *tokens)]
        records.append(array("H", [65535, 2 * (5 + len(body)), index, int(example["label"]), 4, *body]).tobytes())
    header = struct.pack("<4i", 20240522, 1, len(records), max(map(len, records))).ljust(HEADER_BYTES, b"\0")
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    arguments.out.write_bytes(header + b"".join(records))
    print(f"wrote {len(records):,} examples to {arguments.out}", file=sys.stderr)


if __name__ == "__main__":
    main()
