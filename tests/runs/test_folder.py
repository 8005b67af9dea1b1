"""A run folder is data, and damage to it is named."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
import torch

import purerl
from purerl.cli import main
from purerl.core.noise import sample_noise
from purerl.runs.files import read_file, write_file
from purerl.runs.folder import RunFolder
from purerl.runs.replay_files import ReplayFiles
from purerl.trainer import replay
from tests import tasks
from tests.helpers import assert_same_bits, checkpoint

COMMANDS = [
    ["resume"],
    ["eval"],
    ["play", "--video", "v.mp4"],
    ["record", "--dataset", "me/x-v0"],
    ["export"],
    ["report"],
]
BUILD_ENVIRONMENTS = COMMANDS[:4]


@pytest.fixture
def run(train):
    return train("a2c", total_steps=40)


def edit(run, key, value):
    folder = RunFolder(run.dir)
    config = folder.read_config()
    group, name = key.split(".")
    config[group][name] = value
    folder.write_config(config)


@pytest.mark.parametrize(
    ("key", "value", "refusing"),
    [
        ("env.id", "os:system", BUILD_ENVIRONMENTS),
        ("env.id", "tests.tasks:counter_factory", BUILD_ENVIRONMENTS),
        ("env.id", "this:Zen-v0", BUILD_ENVIRONMENTS),
        ("env.id", "${oc.env:SECRET}", BUILD_ENVIRONMENTS),
        ("env.wrappers", ["tests.tasks:counter_factory"], BUILD_ENVIRONMENTS),
        ("net.encoder", "tests.tasks:counter_factory", COMMANDS[:5]),
        ("algo.name", "tests.tasks:counter_factory", COMMANDS[:5]),
        ("rewards.odd", {"name": "os:system"}, COMMANDS[:5]),
        ("algo.lr_schedule", "tests.tasks:counter_factory", COMMANDS[:4]),
    ],
)
def test_no_command_calls_a_function_or_reads_a_variable_that_a_folder_names(
    run, monkeypatch, capsys, key, value, refusing
):
    calls = []
    monkeypatch.setattr(tasks, "counter_factory", lambda *arguments: calls.append(arguments))
    monkeypatch.setattr("os.system", calls.append)
    monkeypatch.setenv("SECRET", "hunter2")
    edit(run, key, value)
    for name, *options in COMMANDS:
        if name == "export" and [name] not in refusing:
            purerl.load(run.dir)  # As export does, and much sooner.
            continue
        try:
            main([name, str(run.dir), *options])
            assert [name, *options] not in refusing or (
                key == "algo.lr_schedule" and name != "resume"
            )
        except SystemExit as refusal:
            assert [name, *options] in refusing
            assert "hunter2" not in str(refusal)
    assert calls == [] and "this" not in sys.modules
    assert "hunter2" not in str(capsys.readouterr())


def test_code_inside_the_folder_is_not_imported(run, monkeypatch):
    (run.dir / "stowaway.py").write_text("raise SystemExit('imported')")
    edit(run, "net.encoder", "stowaway:Net")
    monkeypatch.chdir(run.dir)
    with pytest.raises(purerl.PurerlError, match="code inside the run folder"):
        purerl.load(".")


def test_a_factory_works_once_it_is_given_again_and_load_needs_none(train):
    run = train("a2c", tasks.counter_factory, total_steps=40)
    assert purerl.load(run.dir).act(np.zeros(1))[0] in (0, 1)
    with pytest.raises(purerl.PurerlError, match="give it again"):
        purerl.evaluate(run.dir)
    assert purerl.evaluate(run.dir, env=tasks.counter_factory)["return_mean"] == 3
    main(["resume", str(run.dir), "total_steps=8e1", "env.id=tests.tasks:counter_factory"])
    assert RunFolder(run.dir).read_summary()["env_steps"] == 80


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ("tensor", "lacks the tensor .*params/critic/head.bias"),
        ("cut", "step-0+40.safetensors is cut short"),
        ("newer", "format version 99"),
    ],
)
@pytest.mark.parametrize("use", [purerl.load, purerl.resume])
def test_damage_to_a_checkpoint_is_named(run, damage, message, use):
    (path,) = run.dir.glob("checkpoints/step-*")
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata() | ({"purerl_format": "99"} if damage == "newer" else {})
    arrays = {
        k: v
        for k, v in safetensors.numpy.load_file(path).items()
        if not (damage == "tensor" and k.endswith("critic/head.bias"))
    }
    path.write_bytes(safetensors.numpy.save(arrays, metadata)[: -100 if damage == "cut" else None])
    with pytest.raises(purerl.PurerlError, match=message):
        use(run.dir)
    assert RunFolder(run.dir).read_summary()["status"] == "finished"


def test_nested_data_comes_back_with_its_types(tmp_path):
    data = {
        "a": (1, [2.5, None, "x"]),
        "big": 2**100,
        3: np.float32(1.5),
        "rows": [np.ones(2), np.zeros(2)],
        "t": torch.ones(1),
        "empty": np.zeros(()),
    }
    write_file(tmp_path / "file", data)
    assert repr(read_file(tmp_path / "file")) == repr(data)
    with pytest.raises(purerl.PurerlError, match="Cannot save odd/0, a set"):
        write_file(tmp_path / "file", {"odd": [set()]})


def test_act_refuses_a_batch(run):
    with pytest.raises(purerl.PurerlError, match=r"must have shape \(4,\)"):
        purerl.load(run.dir).act(np.zeros((2, 4)))


@pytest.mark.parametrize("name", ["1/ppo", "1/a2c", "1/sac", "2/ppo", "2/sac"])
def test_a_folder_of_a_released_format_still_loads_and_resumes(tmp_path, name):
    """Never write these folders again: later versions must read them as they are."""
    folder = shutil.copytree(Path(__file__).parent / f"format_{name}", tmp_path / "run")
    expected = RunFolder(folder).read_summary()
    assert purerl.evaluate(folder, 2)["return_mean"] == pytest.approx(
        expected["eval_return"], rel=1e-3
    )
    resumed = purerl.resume(folder, total_steps=2 * expected["env_steps"]).summary
    assert (resumed["status"], resumed["env_steps"]) == ("finished", 2 * expected["env_steps"])


def test_two_resumes_of_format_1_equal_one(tmp_path):
    for name, totals in {"once": [96], "twice": [80, 96]}.items():
        folder = shutil.copytree(Path(__file__).parent / "format_1/sac", tmp_path / name)
        for total in totals:
            purerl.resume(folder, total_steps=total)
    assert_same_bits(tmp_path / "once", tmp_path / "twice")


def test_the_replay_of_format_1_opens_whole(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "format_1/sac", tmp_path / "run")
    (saved,) = (team["learner"] for team in checkpoint(folder)["teams"].values())
    spec, config = purerl.load(folder).spec, RunFolder(folder).read_config()
    ring = replay.init(spec, config["algo"]["replay_size"], len(saved["open_rows"]))
    ReplayFiles(ring, "0").restore(saved, folder / "checkpoints/replay")
    steps = {}
    for name, _ in saved["chunks"]:
        chunk = read_file(folder / "checkpoints/replay" / name)
        for row, following in enumerate(chunk["columns"]["following"]):
            if following >= 0:
                steps[chunk["first"] + row] = chunk["columns"]["observation.0"][row].tobytes()
    batch = replay.sample(ring, sample_noise(replay.noise(5_000), np.random.default_rng(0)))
    assert len(steps) == 64 and batch.valid.all()
    assert {row.tobytes() for row in batch.observation[0][0].numpy()} == set(steps.values())
