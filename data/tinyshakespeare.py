"""Tiny Shakespeare (public domain; compiled by Andrej Karpathy for char-rnn) as token shards."""

import common

URL = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"


def main() -> None:
    parser = common.parser(__doc__, "shards/tinyshakespeare")
    parser.add_argument("--val-tokens", type=int, default=32_768)
    arguments = parser.parse_args()
    common.tokenize([common.read_text(arguments.files, URL)], arguments.tokenizer, arguments.out, arguments.val_tokens)


if __name__ == "__main__":
    main()
