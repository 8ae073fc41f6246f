"""Smol-SmolTalk (Hugging Face; Apache 2.0), chats for small models, as train.jsonl and test.jsonl. Needs pyarrow."""

import json
import sys

import common


def main() -> None:
    arguments = common.parser(__doc__, "shards/smoltalk", tokenizes=False).parse_args()
    out = arguments.out
    if any(out.glob("*.jsonl")):
        sys.exit(f"error: {out} already holds chats: remove them, or choose another --out")
    out.mkdir(parents=True, exist_ok=True)
    partial = {split: out / f".{split}.partial" for split in ("train", "test")}
    with partial["train"].open("w") as train, partial["test"].open("w") as test:
        for file in arguments.files or common.hub_files("HuggingFaceTB/smol-smoltalk", "data", out / ".download"):
            lines = (json.dumps(record) + "\n" for record in common.parquet_records([file], "messages"))
            (test if file.name.startswith("test") else train).writelines(lines)
    for split, path in partial.items():
        path.rename(out / f"{split}.jsonl")


if __name__ == "__main__":
    main()
