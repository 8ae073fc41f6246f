"""Published weights against transformers. These skip where the models cannot be downloaded."""

import pytest
import text_tools
import torch
from conftest import evaluate, train_gpt, write_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

TEXT = (
    "The lighthouse keeper climbed the stairs at dusk, as he had every evening for thirty years. Below him the "
    "harbour was filling with boats, and the first of the autumn storms stood far out over the water. He trimmed the "
    "wick, wound the clockwork that turned the lens, and wrote the time in his book. Then he sat down to wait."
)
SEQ = 32


@pytest.fixture(scope="module", params=["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def published(request):
    folder = text_tools.published(request.param, weights=True)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    return folder, model, AutoTokenizer.from_pretrained(folder)


def test_loss_and_exported_logits(tmp_path, published):
    folder, model, tokenizer = published
    tokens = torch.tensor(tokenizer.encode(TEXT)[: 2 * SEQ + 1])
    shard, rows = write_shard(tmp_path / "text.bin", tokens), tokens[:-1].view(2, SEQ)
    logits = model(rows).logits
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[1:]).item()
    assert evaluate("-e", folder, "-j", shard, f"--device cpu -t {SEQ}")["loss"] == pytest.approx(loss, abs=1e-4)

    exported = tmp_path / "run" / "model"
    train_gpt("-e", folder, "-i", shard, "-o", exported.parent, f"--device cpu -b 1 -t {SEQ} -x 1 -l 0 -v 0 -n 0")
    assert torch.equal(AutoModelForCausalLM.from_pretrained(exported)(rows).logits, logits)
    again = AutoTokenizer.from_pretrained(exported)
    assert (again.encode(TEXT), again.chat_template) == (tokenizer.encode(TEXT), tokenizer.chat_template)
    (exported / "model.safetensors").unlink()  # pytest keeps its last few folders


def test_greedy_output(published):
    folder, model, tokenizer = published
    prompt = tokenizer("The lighthouse keeper climbed", return_tensors="pt")
    expected = model.generate(**prompt, max_new_tokens=40, do_sample=False)[0, prompt.input_ids.shape[1] :]
    flags = "--device cpu --temperature 0 --tokens 40"
    found = train_gpt("sample", "--model", folder, "--prompt", "The lighthouse keeper climbed", flags).stdout
    assert found.removesuffix("\n") == tokenizer.decode(expected, skip_special_tokens=True)
