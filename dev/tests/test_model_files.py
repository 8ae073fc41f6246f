"""Models on their way in and out of the binary, with transformers as the judge."""

import json
import shutil

import numpy as np
import pytest
import torch
from conftest import evaluate, read_log, refusal, train_gpt, write_shard
from reference import VOCAB, make_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

FAMILIES = ["gpt2", "llama", "qwen2", "qwen3"]
SEQ = 100
TOKENS = torch.randint(VOCAB, (2 * SEQ + 1,), generator=torch.Generator().manual_seed(0))


def load(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"]
    return model


def logits_of(model, tokens=TOKENS, seq=SEQ):
    return model(tokens[:-1].view(-1, seq)).logits.flatten(0, 1)


def loss_of(model, tokens=TOKENS, seq=SEQ):
    return torch.nn.functional.cross_entropy(logits_of(model, tokens, seq), tokens[1:])


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, change):
    path = folder / "model.safetensors"
    save_file(change({name: t.clone() for name, t in load_file(path).items()}), path, {"format": "pt"})


@pytest.fixture
def shard(tmp_path):
    return write_shard(tmp_path / "tokens.bin", TOKENS)


@pytest.fixture
def saved(tmp_path):
    def save(family, dtype=torch.float32, **options):
        torch.manual_seed(0)
        make_model(family).to(dtype).save_pretrained(tmp_path / family, **options)
        return tmp_path / family

    return save


@pytest.fixture
def round_trip(tmp_path, shard):
    """Checks that we get the model's loss from `source`, and export a folder with its logits."""

    def check(source, model=None):
        model = model or load(source)
        out = tmp_path / "run"
        train_gpt("--model", source, "--train", shard, "--out", out, f"--device cpu -b 2 -t {SEQ} -x 1 -l 0 -v 0")
        assert read_log(out)[0]["loss"] == pytest.approx(loss_of(model).item(), abs=1e-5)
        assert torch.equal(logits_of(load(out / "model")), logits_of(model))
        return out / "model"

    return check


@pytest.fixture
def refused(shard):
    return lambda model, seq=SEQ: refusal("eval", "--model", model, "--val", shard, f"--device cpu -t {seq}")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_sharded_weights_of_each_type(saved, round_trip, family, dtype):
    folder = saved(family, dtype, max_shard_size="100KB")
    assert (folder / "model.safetensors.index.json").exists()
    round_trip(folder)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_the_older_rope_spelling_is_read_and_written(saved, round_trip, family):
    folder = saved(family)
    model = load(folder)
    scaling = json.loads((folder / "config.json").read_text())["rope_parameters"]
    theta, scaling["type"] = scaling.pop("rope_theta"), scaling.pop("rope_type")
    edit_config(folder, rope_parameters=None, rope_theta=theta, rope_scaling=scaling)
    exported = json.loads((round_trip(folder, model) / "config.json").read_text())
    assert (exported["rope_theta"], exported["rope_scaling"]["rope_type"]) == (theta, scaling["type"])


@pytest.mark.parametrize(
    ("family", "choices"),
    [
        ("gpt2", {"tie_word_embeddings": False}),
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("qwen3", {"attention_bias": True}),
    ],
)
def test_rarer_choices(tmp_path, round_trip, family, choices):
    make_model(family, **choices).save_pretrained(tmp_path / "model")
    round_trip(tmp_path / "model")


def test_gpt2_as_it_was_first_published(saved, round_trip):
    folder = saved("gpt2")
    model = load(folder)
    masks = {"h.0.attn.bias": torch.ones(1, 1, 4, 4, dtype=torch.bool), "h.0.attn.masked_bias": torch.tensor(-1e4)}
    edit_weights(folder, lambda tensors: {name.removeprefix("transformer."): t for name, t in tensors.items()} | masks)
    round_trip(folder, model)


def test_a_tied_head_may_be_stored_twice_but_not_differ(saved, round_trip, refused):
    folder = saved("qwen3")
    edit_weights(folder, lambda tensors: tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"] * 1})
    round_trip(folder)
    edit_weights(folder, lambda tensors: tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"] * 2})
    assert "tie_word_embeddings" in refused(folder)


def test_a_config_saved_on_windows(saved, round_trip):
    folder = saved("llama")
    model = load(folder)
    (folder / "config.json").write_text((folder / "config.json").read_text(), "utf-8-sig", newline="\r\n")
    round_trip(folder, model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_llmc_model_file(tmp_path, round_trip, refused, dtype):
    model = make_model("gpt2", n_inner=None).to(dtype).float()
    body = model.transformer
    tensors = [torch.nn.functional.pad(body.wte.weight, (0, 0, 0, 10), value=7), body.wpe.weight]
    for module in ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"):
        tensors += [block.get_parameter(f"{module}.{kind}").t() for kind in ("weight", "bias") for block in body.h]
    tensors += [body.ln_f.weight, body.ln_f.bias]
    header = np.zeros(256, "<i4")
    header[:8] = 20240326, 3 if dtype == torch.float32 else 5, 256, VOCAB, 2, 2, 128, VOCAB + 10
    flat = torch.cat([tensor.detach().flatten() for tensor in tensors]).to(dtype)
    path = tmp_path / "gpt2.bin"
    path.write_bytes(header.tobytes() + flat.view(torch.uint8).numpy().tobytes())
    round_trip(path, model)
    path.write_bytes(path.read_bytes()[:-2])
    assert "cut short" in refused(path)


def test_one_row_of_1000_at_width_1600(tmp_path):
    model = make_model("gpt2", n_embd=1600, n_head=25, num_hidden_layers=1, max_position_embeddings=1000)
    model.save_pretrained(tmp_path / "model")
    tokens = TOKENS.repeat(5)[:1001]
    shard = write_shard(tmp_path / "row.bin", tokens)
    step = json.loads(train_gpt("-e", tmp_path / "model", "-i", shard, "--device cpu -b 1 -t 1000 -x 1 -v 0").stdout)
    loss = loss_of(model, tokens, 1000)
    loss.backward()
    norm = torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).double().norm()
    assert (step["loss"], step["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_trained_from_its_config_has_our_loss_in_transformers(tmp_path, saved, shard, family):
    out = tmp_path / "run"
    train_gpt("-e", saved(family) / "config.json", "-i", shard, "-o", out, f"--device cpu -b 2 -t {SEQ} -x 10 -v 0")
    loss = evaluate("--model", out / "model", "--val", shard, f"--device cpu -t {SEQ}")["loss"]
    assert loss == pytest.approx(loss_of(load(out / "model")).item(), abs=1e-5)
    assert loss < read_log(out)[0]["loss"] - 0.1


def test_the_files_beside_the_weights_come_along(saved, round_trip):
    folder = saved("llama")
    files = {"tokenizer.model": "pieces", "tokenizer_config.json": "{}", "chat_template.jinja": "{{ messages }}"}
    for name, text in files.items():
        (folder / name).write_text(text)
    (folder / "generation_config.json").write_text('{"eos_token_id": [5, 0], "do_sample": true, "top_k": 20}')
    exported = round_trip(folder)
    assert {name: (exported / name).read_text() for name in files} == files
    settings = load(exported).generation_config
    assert (sorted(settings.eos_token_id), settings.top_k) == ([0, 5], 20)


def test_dropout_is_noted(saved, shard):
    folder = saved("gpt2")
    command = ("--model", folder, "--train", shard, f"--device cpu -t {SEQ} -x 1")
    assert "dropout" not in train_gpt(*command).stderr.replace(str(folder.parent), "")
    edit_config(folder, attn_pdrop=0.1)
    assert "asks for dropout" in train_gpt(*command).stderr


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("gpt2", {"activation_function": "relu"}, "activation_function"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"n_head": 0}, "n_head"),
        ("gpt2", {"n_layer": "two"}, "n_layer"),
        ("gpt2", {"n_layer": 10**9}, "number of layers"),
        ("llama", {"model_type": "mixtral"}, "mixtral"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"head_dim": 256}, "head size"),
        ("llama", {"num_key_value_heads": 3}, "number of heads"),
        ("llama", {"intermediate_size": 100}, "multiple of 8"),
        ("llama", {"hidden_size": None}, "hidden_size"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}, "use_sliding_window"),
        ("qwen3", {"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
    ],
)
def test_config_is_refused_by_name(tmp_path, refused, family, changes, named):
    AutoConfig.for_model(family, num_hidden_layers=2, hidden_size=768).save_pretrained(tmp_path)
    edit_config(tmp_path, **changes)
    assert named in refused(tmp_path / "config.json").replace(str(tmp_path), "")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
@pytest.mark.parametrize(
    ("contents", "named"),
    [
        (b"<!DOCTYPE html>\n<html><body>Access denied</body></html>", "HTML"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 548105171\n", "LFS"),
    ],
    ids=["page", "pointer"],
)
def test_a_failed_download_is_named(saved, refused, name, contents, named):
    folder = saved("gpt2")
    (folder / name).write_bytes(contents)
    assert named in refused(folder)
    assert named in refused(folder / name)


def test_damaged_or_mismatched_weights_are_named(saved, refused):
    weights = saved("llama") / "model.safetensors"
    folder, whole = weights.parent, weights.read_bytes()
    for size in (0, 100, len(whole) - 1):
        weights.write_bytes(whole[:size])
        assert "cut short" in refused(folder)
    for change, named in [
        (lambda tensors: tensors | {"score.weight": torch.zeros(2, 64)}, "score.weight"),
        (lambda tensors: {name: t for name, t in tensors.items() if "lm_head" not in name}, "lacks the tensor lm_head"),
        (lambda tensors: tensors | {"model.norm.weight": torch.zeros(65)}, "[65]"),
        (lambda tensors: tensors | {"model.norm.weight": torch.zeros(64, dtype=torch.int8)}, "I8"),
    ]:
        weights.write_bytes(whole)
        edit_weights(folder, change)
        assert named in refused(folder)


def test_missing_files_are_named(saved, refused):
    folder = saved("gpt2", max_shard_size="500KB")
    assert "256 positions" in refused(folder, seq=257)
    last = max(folder.glob("model-*"))
    last.unlink()
    assert last.name in refused(folder)
    (folder / "model.safetensors.index.json").rename(folder / "pytorch_model.bin")
    assert "pickle" in refused(folder)
    (folder / "pytorch_model.bin").unlink()
    assert "no model.safetensors" in refused(folder)
    shutil.rmtree(folder)
    assert "gpt2-124m" in refused(folder)
