"""Fine-tuning from chats to an exported folder, with transformers as the judge."""

import shutil

import pytest
import torch
from conftest import evaluate, read_log, train_gpt
from text_tools import SMOLLM2, published, write_lines, write_tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM


def chat(number):
    return [
        {"role": "user", "content": f"Where is parcel {number}?" + " Hurry." * (number % 3)},
        {"role": "assistant", "content": f"Parcel {number} is on shelf {number % 10}."},
    ]


def write_chats(path, numbers):
    return write_lines(path, [{"messages": chat(number)} for number in numbers])


def answer_loss(folder, chats):
    """transformers' mean loss over the answers, with each chat alone in its row, and their token count."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    total, count = 0, 0
    for messages in chats:
        start = len(tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, return_dict=False))
        ids = tokenizer.apply_chat_template(messages, return_dict=False)
        ids = torch.tensor(ids[: ids.index(tokenizer.eos_token_id, start) + 1])
        with torch.no_grad():
            logits = model(ids[None]).logits[0, start - 1 : -1]
        total += torch.nn.functional.cross_entropy(logits, ids[start:], reduction="sum").item()
        count += len(ids) - start
    return total / count, count


@pytest.mark.parametrize("family", ["gpt2", "qwen", "llama3"])
def test_packed_chats_have_the_loss_of_each_alone(family, device, tmp_path):
    """The base model has no chat template, so this also shows that the export carries the one that was used."""
    torch.manual_seed(0)
    shape = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=4010, max_position_embeddings=256, initializer_range=0.1, **shape)
    LlamaForCausalLM(config).save_pretrained(write_tokenizer(tmp_path / "base", family))
    chats = write_chats(tmp_path / "chats.jsonl", range(90, 110))
    train_gpt("-x 2 --device", device, "--model", tmp_path / "base", "--train", chats, "--out", tmp_path / "run")

    scores = evaluate("--device", device, "--model", tmp_path / "run/model", "--val", chats)
    loss, count = answer_loss(tmp_path / "run/model", map(chat, range(90, 110)))
    assert scores["tokens"] == count
    assert scores["loss"] == pytest.approx(loss, rel=1e-5 if device == "cpu" else 3e-3)


def test_smollm2_learns_with_the_default_recipe(tmp_path):
    base, run = published(SMOLLM2, weights=True), tmp_path / "run"
    unseen = range(108, 112)
    chats, val = write_chats(tmp_path / "chats.jsonl", range(100, 108)), write_chats(tmp_path / "val.jsonl", unseen)
    train_gpt("--device cpu --model", base, "--train", chats, "--val", val, "--out", run, timeout=900)
    validations = read_log(run, "val_loss")
    assert validations[0]["step"] == 0
    assert validations[-1]["val_loss"] < validations[0]["val_loss"] - 0.3
    assert answer_loss(run / "model", map(chat, unseen))[0] == pytest.approx(validations[-1]["val_loss"], rel=1e-4)
    shutil.rmtree(run)  # two gigabytes
