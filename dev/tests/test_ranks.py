"""Jobs of several real processes: how they start, find each other, and end when one of them does."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path

import numpy as np
import pytest
from conftest import BINARY, ROOT, command_line, read_log, refusal, train_gpt, write_shard

ENDLESS = 1_000_000


@pytest.fixture(scope="module")
def shard(tmp_path_factory):
    """Skewed tokens, so that the loss falls."""
    tokens = np.minimum(np.random.default_rng(0).geometric(0.1, 20_000), 255)
    return write_shard(tmp_path_factory.mktemp("data") / "tokens.bin", tokens)


def flags(shard, out, device="cpu", steps=6):
    recipe = f"-e tiny -t 32 -b 1 -d 192 -x {steps} -l 0.001 -u 1 -v 0 --bucket-mib 0.3 --device {device}"
    return [*recipe.split(), "--train", str(shard), "--out", str(out)]


@pytest.fixture(scope="module")
def expect_one_ranks_run(shard, tmp_path_factory):
    """A check that the run in a folder followed a lone rank's to rounding."""
    logs = {}

    def check(out, device="cpu"):
        if device not in logs:
            alone = tmp_path_factory.mktemp("alone") / "run"
            train_gpt(*flags(shard, alone, device))
            logs[device] = read_log(alone)
            assert logs[device][-1]["loss"] < logs[device][0]["loss"] - 0.1
        # On the GPU, a last bit of a sum can move a weight by a whole BF16 step.
        for field, tolerance in {"loss": (1e-5, 1e-3), "grad_norm": (1e-4, 1e-2)}.items():
            got, wanted = ([step[field] for step in log] for log in (read_log(out), logs[device]))
            assert got == pytest.approx(wanted, rel=tolerance[device == "cuda"]), field

    return check


@pytest.fixture
def start():
    """Starts processes, and kills those that a failed test leaves behind."""
    started = []

    def start_one(line, environment=None, **options):
        environment = os.environ | {"OMP_NUM_THREADS": "1"} | {k: str(v) for k, v in (environment or {}).items()}
        started.append(subprocess.Popen(line, env=environment, stderr=subprocess.PIPE, text=True, **options))
        return started[-1]

    yield start_one
    for process in started:
        process.kill()
        process.wait()
        process.stderr.close()


def succeed(*processes):
    for process in processes:
        stderr = process.communicate(timeout=120)[1]
        assert process.returncode == 0, stderr


def error_of(process, status=1):
    """The one error line with which a process must end."""
    stderr = process.communicate(timeout=30)[1]
    errors = [line for line in stderr.splitlines() if line.startswith("error: ")]
    assert (process.returncode, len(errors)) == (status, 1), stderr
    return errors[0]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def wait_for_a_step(out):
    log = out / "log.jsonl"
    wait_until(lambda: log.exists() and '"loss"' in log.read_text())


def parent_of(pid):
    """None once the process has ended."""
    with contextlib.suppress(OSError):
        state, parent = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:2]
        return None if state == "Z" else int(parent)


def ranks_of(process):
    """The process ids of what --ranks started, by rank."""
    children = [int(path.name) for path in Path("/proc").glob("[0-9]*") if parent_of(path.name) == process.pid]
    environments = {pid: Path(f"/proc/{pid}/environ").read_bytes() for pid in children}
    return sorted(children, key=lambda pid: environments[pid].split(b"TRAIN_GPT_RANK=")[1][:1])


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def job(size, port=None, **more):
    """Each rank's environment, as srun sets it. With a port, each rank is a machine of its own, on loopback."""
    common = {"SLURM_JOB_ID": uuid.uuid4().int, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": size} | more
    if port:
        common |= {"SLURM_STEP_NUM_NODES": size, "SLURM_STEP_NODELIST": "127.0.0.[1-2,7],other", "MASTER_PORT": port}
    return [common | {"SLURM_PROCID": rank, "SLURM_LOCALID": 0 if port else rank} for rank in range(size)]


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("launcher", ["local", "mpirun", "torchrun"])
def test_ranks_follow_one_rank(launcher, size, device, shard, tmp_path, start, expect_one_ranks_run):
    if launcher == "mpirun" and not shutil.which("mpirun"):
        pytest.skip("no mpirun")
    environment = {"TRAIN_GPT": BINARY, "PYTHON": sys.executable, "RANKS": size, "HOSTS": f"localhost:{size}"}
    environment |= {"OMPI_ALLOW_RUN_AS_ROOT": 1, "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1}
    succeed(start([ROOT / f"scripts/launch_{launcher}.sh", *flags(shard, tmp_path / "run", device)], environment))
    expect_one_ranks_run(tmp_path / "run", device)


@pytest.mark.parametrize("spans_machines", [False, True])
def test_slurm_ranks_follow_one_rank(spans_machines, shard, tmp_path, start, expect_one_ranks_run):
    line = command_line(*flags(shard, tmp_path / "run"))
    succeed(*[start(line, rank) for rank in reversed(job(3, spans_machines and free_port()))])
    expect_one_ranks_run(tmp_path / "run")


def test_a_batch_script_without_srun_is_one_rank(shard, tmp_path, start, expect_one_ranks_run):
    sbatch = {"SLURM_JOB_ID": 1, "SLURM_NTASKS": 8, "SLURM_PROCID": 0, "SLURM_LOCALID": 0}
    succeed(start(command_line(*flags(shard, tmp_path / "run")), sbatch))
    expect_one_ranks_run(tmp_path / "run")


def test_ranks_divide_the_cores_that_they_share(shard, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    result = train_gpt(*flags(shard, tmp_path / "run", steps=1), "--ranks 2", env=environment)
    assert f"CPU, {max(1, len(os.sched_getaffinity(0)) // 2)} thread" in result.stderr


def test_two_jobs_at_once_do_not_mix(shard, tmp_path, start, expect_one_ranks_run):
    """The jobs' flags differ, so a rank that joined the wrong one would fail."""
    jobs = {tmp_path / "a": job(2), tmp_path / "b": job(2)}
    succeed(*[start(command_line(*flags(shard, out)), jobs[out][rank]) for rank in (1, 0) for out in jobs])
    for out in jobs:
        expect_one_ranks_run(out)


def test_a_shared_port_admits_only_its_own_job(shard, tmp_path, start, expect_one_ranks_run):
    port, line = free_port(), command_line(*flags(shard, tmp_path / "run"))
    own, other = job(2, port), job(2, port, TRAIN_GPT_DEADLINE=2)
    rank_zero = start(line, own[0])
    assert "rank 0 did not arrive" in error_of(start(line, other[1]))
    assert "give this job its own MASTER_PORT" in error_of(start(line, other[0]))
    with socket.create_connection(("127.0.0.1", port)) as browser:
        browser.sendall(b"GET / HTTP/1.0\r\n")
        assert browser.recv(1) == b""
    succeed(start(line, own[1]), rank_zero)
    expect_one_ranks_run(tmp_path / "run")


def test_an_absent_rank_is_named(shard, tmp_path, start):
    ranks = job(4, TRAIN_GPT_DEADLINE=2)
    for process in [start(command_line(*flags(shard, tmp_path / "run")), ranks[rank]) for rank in (0, 2)]:
        assert "ranks 1, 3 did not arrive on this machine within 2 s" in error_of(process)


def test_other_flags_are_named(shard, tmp_path, start):
    seeds = zip(job(3), (1, 1, 2), strict=True)
    for process in [start(command_line(f"--seed {s}", *flags(shard, tmp_path / "run")), rank) for rank, s in seeds]:
        assert "rank 2 has other flags than rank 0: '--seed 2' against '--seed 1'" in error_of(process)


def test_one_ranks_error_reaches_all(shard, tmp_path, start):
    line = command_line(*flags(shard.name, tmp_path / "run"))
    folders = zip(job(3), (shard.parent, tmp_path, shard.parent), strict=True)
    for process in [start(line, rank, cwd=folder) for rank, folder in folders]:
        error = error_of(process)
        assert error.startswith("error: rank 1: ") and shard.name in error


def test_local_ranks_report_bad_input_once(tmp_path):
    assert "missing.bin" in refusal(*flags(tmp_path / "missing.bin", tmp_path / "run"), "--ranks 3")


@pytest.mark.parametrize(
    ("environment", "complaint"),
    [
        ({"RANK": 0, "WORLD_SIZE": 2}, "set MASTER_ADDR"),
        ({"RANK": 2, "WORLD_SIZE": 2}, "rank 2 of only 2"),
        ({"RANK": "x", "WORLD_SIZE": 2}, "RANK is 'x'"),
        ({"RANK": 0, "WORLD_SIZE": 3, "LOCAL_WORLD_SIZE": 3}, "started 3 ranks, but --ranks asks for 2"),
    ],
)
def test_a_bad_launch_is_refused(environment, complaint, shard, tmp_path, start):
    assert complaint in error_of(start(command_line(*flags(shard, tmp_path / "run"), "--ranks 2"), environment))


def test_a_dead_rank_stops_the_rest(device, shard, tmp_path, start):
    ranks = [start(command_line(*flags(shard, tmp_path / "run", device, ENDLESS)), rank) for rank in job(3)]
    wait_for_a_step(tmp_path / "run")
    ranks[1].kill()
    for survivor in ranks[::2]:
        error = error_of(survivor)
        assert "rank 1 died" in error or (device == "cuda" and "NCCL failed" in error)  # whichever notices first


@pytest.mark.parametrize("frozen", [0, 2])
def test_a_frozen_rank_stops_the_rest(frozen, shard, tmp_path, start):
    line = command_line(*flags(shard, tmp_path / "run", steps=ENDLESS))
    ranks = [start(line, rank) for rank in job(3, free_port(), TRAIN_GPT_DEADLINE=3)]
    wait_for_a_step(tmp_path / "run")
    ranks.pop(frozen).send_signal(signal.SIGSTOP)
    for survivor in ranks:
        assert f"rank {frozen} gave no sign of life for 3 s" in error_of(survivor)


def test_a_rank_that_is_stuck_is_ended(shard, tmp_path, start):
    """Rank 1's model is a pipe that no one writes, which holds it as a GPU would that waits on a dead peer."""
    os.mkfifo(tmp_path / "config.json")
    line = command_line("--model config.json --device cpu --train", shard)
    ranks = job(2)
    failing, stuck = start(line, ranks[0], cwd=shard.parent), start(line, ranks[1], cwd=tmp_path)
    assert error_of(stuck) == error_of(failing)


@pytest.fixture
def running(shard, tmp_path, start):
    """A job under --ranks that has begun to train: its parent, and its ranks' process ids."""
    parent = start(command_line(*flags(shard, tmp_path / "run", steps=ENDLESS), "--ranks 2"))
    wait_for_a_step(tmp_path / "run")
    ranks = ranks_of(parent)
    assert len(ranks) == 2
    return parent, ranks


def test_a_killed_local_rank_gives_its_status(running):
    parent, ranks = running
    os.kill(ranks[1], signal.SIGKILL)
    assert "rank 1 was ended by signal 9" in error_of(parent, status=128 + 9)


def test_a_killed_parent_leaves_no_orphans(running):
    parent, ranks = running
    parent.kill()
    wait_until(lambda: all(parent_of(pid) is None for pid in ranks), seconds=10)


@pytest.mark.parametrize("request_to_stop", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_the_parent_saves_and_stops(request_to_stop, running, tmp_path):
    parent, _ = running
    parent.send_signal(request_to_stop)
    succeed(parent)
    assert any((tmp_path / "run/checkpoints").iterdir())
