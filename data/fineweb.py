"""A sample of FineWeb or FineWeb-Edu (Hugging Face; ODC-By 1.0) as token shards. Needs pyarrow."""

import common


def main() -> None:
    parser = common.parser(__doc__, "shards/fineweb")
    parser.add_argument("--edu", action="store_true", help="FineWeb-Edu, the educational part")
    parser.add_argument("--sample", choices=("10BT", "100BT", "350BT"), default="10BT", help="billions of tokens")
    parser.add_argument("--val-tokens", type=int, default=100_000_000)
    arguments = parser.parse_args()
    dataset = "HuggingFaceFW/fineweb-edu" if arguments.edu else "HuggingFaceFW/fineweb"
    files = arguments.files or common.hub_files(dataset, f"sample/{arguments.sample}", arguments.out / ".download")
    texts = (record["text"] for record in common.parquet_records(files, "text"))
    common.tokenize(texts, arguments.tokenizer, arguments.out, arguments.val_tokens)


if __name__ == "__main__":
    main()
