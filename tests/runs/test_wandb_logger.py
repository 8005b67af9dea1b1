import multiprocessing
import os
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

from purerl.runs import wandb_logger
from purerl.runs.wandb_logger import WandbLogger
from tests.wandb_files import read_offline_run

ROWS = [{"env_steps": steps, "loss/policy": steps / 1000} for steps in (100, 200, 300)]

# Runs first in every worker. A start online goes to `online`, so no test can reach a server.
MOCKS = """
import os, time, wandb
real_init, real_login = wandb.init, wandb.login
def online(**options):
    raise AssertionError("went online")
def fail(*args, **kwargs):
    raise wandb.Error("out of\\norder")
def hang(*args, **kwargs):
    time.sleep(600)
wandb.init = lambda **options: (real_init if options["mode"] == "offline" else online)(**options)
wandb.login = lambda *, prompt, verify: not (prompt or verify)
"""


def processes_of(home):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.pid != os.getpid() and process.environ().get("HOME") == str(home):
                found.append(process)
    return found


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """An empty home and working folder. It also marks the processes that a test must not leave."""
    home = tmp_path / "home"
    home.mkdir()
    for name in list(os.environ):
        if name.startswith(("WANDB_", "XDG_", "NETRC")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(home)
    yield home
    assert eventually(lambda: not processes_of(home))


@pytest.fixture
def mock_wandb(tmp_path, monkeypatch):
    def mock_wandb(code):
        (tmp_path / "sitecustomize.py").write_text(MOCKS + textwrap.dedent(code))
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    return mock_wandb


def start(folder, notes, rows=ROWS, **options):
    defaults = {"mode": "offline", "project": "tests", "entity": None, "group": None, "tags": []}
    options = defaults | {"run_id": "abc", "config": {}} | options
    logger = WandbLogger(folder=folder, notify=notes.append, **options)
    for row in rows:
        logger.log(row)
    return logger


def log_a_run(folder, policy_file=None, **options):
    notes = []
    logger = start(folder, notes, **options)
    logger.finish({"eval_return": 500.0}, policy_file, failed=False)
    logger.wait()
    return notes


def test_a_run_is_logged_whole_and_leaves_no_other_trace(tmp_path, home, capfd):
    folder, policy_file = tmp_path / "essai numéro 1", tmp_path / "policy.safetensors"
    policy_file.write_bytes(b"weights")
    config = {"algo": {"lr": 0.001}, "net": {"hidden": [64, 64]}}
    environment = dict(os.environ)

    notes = log_a_run(folder, policy_file, entity="us", group="lr", tags=("a",), config=config)

    assert (notes, capfd.readouterr()) == ([], ("", ""))
    assert dict(os.environ) == environment
    assert list(home.iterdir()) == []
    assert processes_of(home) == []
    policy_file.unlink()
    run = read_offline_run(folder)
    assert (run.id, run.name, run.project, run.entity) == ("abc", folder.name, "tests", "us")
    assert (run.group, run.tags, run.config) == ("lr", ["a"], config)
    assert (run.history, run.x_axes) == (ROWS, {"*": "env_steps"})
    assert (run.summary["eval_return"], run.exit_code) == (500, 0)
    ((kind, _, (staged,)),) = run.artifacts
    assert (kind, staged.read_bytes()) == ("model", b"weights")
    assert staged.is_relative_to(folder)


def test_members_of_a_population_are_separate_runs_in_one_worker(tmp_path, home):
    notes, row = [], {}
    loggers = [
        start(tmp_path / f"{seed}", notes, [], run_id=f"id{seed}", group="g", config={"seed": seed})
        for seed in range(3)
    ]
    assert len(set(psutil.Process().children()) & set(processes_of(home))) == 1
    for seed, logger in enumerate(loggers):
        row.update(env_steps=np.int64(10), score=np.float32(seed))
        logger.log(row)
        logger.finish({}, None, failed=seed == 1)
    for logger in loggers:
        logger.wait()

    assert notes == []
    for seed in range(3):
        run = read_offline_run(tmp_path / f"{seed}")
        assert (run.group, run.config, run.exit_code) == ("g", {"seed": seed}, int(seed == 1))
        assert run.history == [{"env_steps": 10, "score": seed}]


def test_a_killed_run_keeps_its_rows_and_continues_under_its_id(tmp_path, home):
    code = f"""
        import os, pathlib, time
        from purerl.runs.wandb_logger import WandbLogger
        logger = WandbLogger(mode="offline", project="tests", entity=None, group=None, tags=[],
            run_id="abc", folder=pathlib.Path("../run"), config={{}}, notify=print)
        for row in {ROWS}:
            logger.log(row)
        time.sleep(0.5)
        os._exit(9)
    """
    assert subprocess.run([sys.executable, "-c", textwrap.dedent(code)]).returncode == 9
    assert eventually(lambda: not processes_of(home))
    assert read_offline_run(tmp_path / "run").exit_code == 1

    assert log_a_run(tmp_path / "run", rows=ROWS[1:]) == []
    run = read_offline_run(tmp_path / "run")
    assert run.history == ROWS + ROWS[1:]
    assert (run.starts, run.resumes, run.exit_code) == (2, True, 0)


def test_a_run_online_says_nothing(tmp_path, mock_wandb):
    mock_wandb("online = lambda **options: real_init(**options | dict(mode='offline', name='on'))")
    assert log_a_run(tmp_path, mode="online") == []
    run = read_offline_run(tmp_path)
    assert (run.name, run.history) == ("on", ROWS)


@pytest.mark.parametrize(
    ("mock", "reason"),
    [
        ("wandb.login = real_login", "W&B has no login"),  # It looks in the empty home folder.
        ("online = fail", "(out of order)"),
        ("online = hang", "(no answer in 2 s)"),
        pytest.param(
            """
            def online(**options):
                real_init(**options | dict(mode="offline", dir=os.environ["HOME"]))
                fail()
            """,
            "could not start online",
            id="the service keeps the id",
        ),
    ],
)
def test_a_start_that_fails_online_goes_offline(tmp_path, mock_wandb, monkeypatch, mock, reason):
    mock_wandb(mock)
    monkeypatch.setattr(wandb_logger, "START_SECONDS", 2.0)
    (note,) = log_a_run(tmp_path / "run", mode="online")
    assert reason in note
    assert "wandb sync" in note
    run = read_offline_run(tmp_path / "run")
    assert (run.id, run.history, run.exit_code) == ("abc", ROWS, 0)


@pytest.mark.parametrize(
    ("mock", "reason"),
    [
        ("import sys; sys.modules['wandb'] = None", "could not record this run"),
        ("real_init = fail", "could not record this run (out of order)"),
        ("wandb.Run.log = fail", "could not log a row (out of order)"),
        ("wandb.Run.finish = fail", "could not record this run (out of order)"),
        ("wandb.Run.log = lambda *args: os._exit(1)", "stopped unexpectedly"),
    ],
)
def test_an_error_becomes_one_line(tmp_path, mock_wandb, mock, reason):
    mock_wandb(mock)
    (note,) = log_a_run(tmp_path)
    assert reason in note


def test_a_worker_that_cannot_start_becomes_one_line(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "missing"))
    (note,) = log_a_run(tmp_path)
    assert "could not start" in note


def test_a_missing_policy_file_costs_only_the_artifact(tmp_path):
    (note,) = log_a_run(tmp_path, Path("missing.safetensors"))
    assert "could not save the policy" in note
    run = read_offline_run(tmp_path)
    assert (run.history, run.artifacts, run.exit_code) == (ROWS, [], 0)


def test_a_population_waits_out_an_outage_once_and_can_sync_later(
    tmp_path, mock_wandb, monkeypatch
):
    mock_wandb("wandb.Run.finish = hang")
    monkeypatch.setattr(wandb_logger, "FLUSH_SECONDS", 3.0)
    monkeypatch.setattr(wandb_logger, "EXIT_SECONDS", 0.1)
    notes = []
    loggers = [start(tmp_path / name, notes, run_id=name) for name in "abc"]
    assert eventually(lambda: len(list(tmp_path.glob("*/wandb/offline-*/*.wandb"))) == 3)

    began = time.monotonic()
    for logger in loggers:
        logger.finish({}, None, failed=False)
    for logger in loggers:
        logger.wait()

    assert 3 <= time.monotonic() - began < 6
    assert len(notes) == 3
    assert all("wandb sync --include-online" in note for note in notes)
    assert read_offline_run(tmp_path / "c").history == ROWS


def test_a_worker_that_reads_nothing_holds_up_no_call(tmp_path, mock_wandb, monkeypatch):
    mock_wandb("hang()")
    monkeypatch.setattr(wandb_logger, "FLUSH_SECONDS", 0.1)
    monkeypatch.setattr(wandb_logger, "EXIT_SECONDS", 0.1)
    began = time.monotonic()
    (note,) = log_a_run(tmp_path, rows=ROWS * 5000)  # Far more than a pipe holds.
    assert time.monotonic() - began < 5
    assert "did not finish" in note


def test_a_process_exits_during_an_outage_without_waiting(tmp_path, home, mock_wandb):
    mock_wandb("wandb.Run.finish = hang")
    code = """
        import pathlib
        from purerl.runs import wandb_logger
        wandb_logger.FLUSH_SECONDS = 2
        wandb_logger.WandbLogger(mode="offline", project="tests", entity=None, group=None, tags=[],
            run_id="abc", folder=pathlib.Path("../run"), config={}, notify=print)
    """
    command = [sys.executable, "-c", textwrap.dedent(code)]
    ended = subprocess.run(command, capture_output=True, timeout=30)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, b"", b"")
    assert eventually(lambda: not processes_of(home))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_logs_its_own_run_beside_its_parents(tmp_path):
    notes = []
    parent = start(tmp_path / "parent", notes)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(len(log_a_run(tmp_path / "child", run_id="child")))
    )
    child.start()
    child.join(60)
    parent.wait()

    assert (child.exitcode, notes) == (0, [])
    for name, exit_code in [("child", 0), ("parent", 1)]:  # The parent's was never finished.
        run = read_offline_run(tmp_path / name)
        assert (run.history, run.exit_code) == (ROWS, exit_code)
