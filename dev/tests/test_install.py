"""`make install`, `make dist` and --version. The binary is taken as it was built."""

import re
import shlex
import subprocess
import tarfile

from conftest import ROOT, train_gpt


def make(*arguments):
    line = ["make", "--assume-old=binary", *arguments]
    return subprocess.run(line, cwd=ROOT, capture_output=True, text=True, check=True).stdout


def assert_trains_and_samples(prefix, folder):
    def run(*arguments):
        line = [prefix / "bin/train_gpt", *arguments, "--device", "cpu"]
        return subprocess.run(line, cwd=folder, env={}, capture_output=True, text=True, check=True).stdout

    (folder / "text.txt").write_text("far from the checkout " * 200)
    run("--model", "tiny", "--train", "text.txt", "-t", "32", "-b", "4", "-x", "60", "--out", "run")
    assert "checkout" in run("sample", "--model", "run/model", "--prompt", "far from ", "--temperature", "0")
    assert (prefix / "share/doc/train_gpt/docs/memory.md").is_file()


def test_an_installed_binary_works_outside_the_checkout(tmp_path):
    make("install", f"PREFIX={tmp_path}/my prefix")
    assert_trains_and_samples(tmp_path / "my prefix", tmp_path)


def test_the_tarball_works_outside_the_checkout(tmp_path):
    name = re.search(r"build/(\S+)\.tar\.gz", make("dist"))[1]
    with tarfile.open(ROOT / f"build/{name}.tar.gz") as tarball:
        assert all(member.startswith(name) for member in tarball.getnames())
    subprocess.run(["tar", "-xf", ROOT / f"build/{name}.tar.gz"], cwd=tmp_path, check=True)
    assert_trains_and_samples(tmp_path / name, tmp_path)


def test_the_version_names_the_commit_back_ends_and_cards():
    lines = train_gpt("--version").stdout.splitlines()
    assert re.fullmatch(r"train_gpt [\d.]+, commit ([0-9a-f]{7,}(-dirty)?|unknown)", lines[0])
    assert lines[1].startswith("back ends: cpu")
    assert ("cuda" in lines[1]) == lines[2].startswith("cards: sm_")


def test_the_training_examples_in_the_help_can_be_planned(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    examples = re.findall(r"^  train_gpt (--model [a-z].*)", train_gpt("--help").stdout, re.MULTILINE)
    assert len(examples) >= 3
    for example in examples:
        assert "total" in train_gpt(*shlex.split(example), "--dry-run", cwd=tmp_path).stdout
