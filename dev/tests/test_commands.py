"""`eval` and `sample`, on a byte-level model that has learned one sentence."""

import json
import math
import subprocess

import numpy as np
import pytest
from conftest import command_line, evaluate, read_log, refusal, train_gpt, write_shard

SENTENCE = "the quick brown fox jumps över the lazy dog. "


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parrot")
    (folder / "text.txt").write_text(SENTENCE * 200)
    train_gpt("--model", "tiny", "--train", folder / "text.txt", "--device cpu -t 64 -b 4 -x 150 -v 0 --out", folder)
    return folder / "model"


def sample(model, prompt, *flags, **options):
    return train_gpt("sample", "--model", model, "--prompt", prompt, *flags, **options).stdout


def write_hellaswag(path, examples):
    records = []
    for index, (context, endings, label) in enumerate(examples):
        texts = [word for text in [context, *endings] for word in [len(text), *text.encode()]]
        records.append([65535, 2 * (5 + len(texts)), index, label, 4, *texts])
    header = np.zeros(256, "<i4")
    header[:4] = 20240522, 1, len(records), 2 * max(map(len, records))
    path.write_bytes(header.tobytes() + np.concatenate(records).astype("<u2").tobytes())
    return path


def test_sample_continues_the_prompt(model, device):
    assert sample(model, "the quick", f"--temperature 0 --tokens 26 --device {device}") == " brown fox jumps över the\n"


def test_sample_stops_before_a_stop_text(model):
    assert sample(model, "the quick", "--temperature 0 --stop foxes --stop umps --stop dog") == " brown fox j\n"
    assert sample(model, "the quick", "--temperature 0 --stop foxes --tokens 10") == " brown fox\n"


def test_sample_follows_its_seed(model):
    texts = [sample(model, "the", f"--temperature 5 --tokens 40 {seed}") for seed in ["--seed 1", "--seed 1", "", ""]]
    assert texts[0] == texts[1] and texts[2] != texts[3]


def test_a_prompt_may_be_longer_than_the_context_or_look_like_a_flag(model):
    assert sample(model, "x" * 1000, "--tokens 3 --temperature 0").endswith("\n")
    for prompt in ["-f", "-nk"]:
        assert sample(model, prompt, "--tokens 5 --seed 1") == sample(
            model, "", f"--prompt={prompt} --tokens 5 --seed 1"
        )


def test_chat_answers_and_stops(tmp_path):
    pairs = {"ping": "pong", "tick": "tock"}
    chats = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in pairs.items()]
    lines = [json.dumps({"messages": first + second}) + "\n" for first in chats for second in chats]
    (tmp_path / "chats.jsonl").write_text("".join(lines))
    flags = "--device cpu -t 96 -b 4 -x 200 -v 0 --out"
    train_gpt("--model", "tiny", "--train", tmp_path / "chats.jsonl", flags, tmp_path / "run")

    model = tmp_path / "run/model"
    assert sample(model, "tick", "--chat --temperature 0") == " tock\n"
    assert (
        train_gpt("sample", "--model", model, "--chat --temperature 0", input="tick\n\nping\r\n").stdout
        == " tock\n pong\n"
    )


def test_eval_counts_every_whole_row(model, tmp_path):
    shard = write_shard(tmp_path / "val.bin", [*(SENTENCE * 10).encode()][: 7 * 64 + 30])
    flags = ["--model", model, "--val", shard, "--device cpu -t 64"]
    scores = evaluate(*flags)
    assert scores["tokens"] == 7 * 64 and scores["loss"] < 0.3
    assert scores["perplexity"] == pytest.approx(math.exp(scores["loss"]))
    assert scores["bits_per_byte"] == pytest.approx(scores["loss"] / math.log(2))
    assert evaluate(*flags, "-b 3 --ranks 2 --head-tile 7") == pytest.approx(scores, rel=1e-5)
    assert evaluate(*flags, "-b 2 -m 2")["tokens"] == 4 * 64


def test_hellaswag(model, tmp_path, device):
    endings = [" brown fox", " lazy", " jumps", " dog. the quick"]
    examples = [("the quick", endings, 0), ("brown fox", endings, 2), ("r the lazy", endings, 3), ("quick", endings, 1)]
    path = write_hellaswag(tmp_path / "hellaswag.bin", examples)
    assert evaluate("--model", model, "--hellaswag", path, f"--device {device} -t 72 -b 1")["hellaswag"] == 0.75

    flags = ["--train", model.parent / "text.txt", "--hellaswag", path, "--device cpu -t 8 -x 2 -v 1 --ranks 2"]
    train_gpt("--model", model, *flags, "--out", tmp_path / "run")
    assert [line["hellaswag"] for line in read_log(tmp_path / "run", "hellaswag")] == [0.75] * 3


def test_a_result_that_cannot_be_written_is_an_error(model):
    for command in (["sample", "--tokens 3"], ["eval", "-m 1 --val", model.parent / "text.txt"]):
        with open("/dev/full", "w") as full:
            line = command_line(*command, "--device cpu --model", model)
            result = subprocess.run(line, stdout=full, stderr=subprocess.PIPE, text=True, check=False)
        assert result.returncode == 1 and "cannot write to standard output" in result.stderr


def test_each_command_has_its_own_flags():
    assert "--top-k" in train_gpt("sample", "--help").stdout
    assert "--top-k" not in train_gpt("eval", "--help").stdout
    assert "'train_gpt eval' has no flag --lr" in refusal("eval", "--lr 1")
