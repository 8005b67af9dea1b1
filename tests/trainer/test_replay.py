import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import purerl
from purerl.compiler.loops import assign
from purerl.core.noise import sample_noise
from purerl.core.spec import Spec
from purerl.core.state import Batch
from purerl.core.trees import tree_map
from purerl.envs.source import Outcomes
from purerl.runs.replay_files import ReplayFiles
from purerl.trainer import replay
from purerl.trainer.replay import row_bytes
from purerl.training import sizes
from tests.helpers import SMALL_NET, checkpoint
from tests.tasks import Anything, Counter, box

SPEC = Spec(box(1), box(1))


def empty(time, slots):
    start, action = np.zeros((time, slots), bool), np.zeros((time, slots, 1), np.float32)
    outcomes = Outcomes.empty(SPEC, time, slots)._asdict()
    return Batch(SPEC.observation_arrays(time, slots), None, start, action, **outcomes)


def sample(ring, generator, sequences, *window):
    noise = sample_noise(replay.noise(sequences), generator)
    return tree_map(torch.Tensor.numpy, replay.sample(ring, noise, *window))


def counting(slots, generator, holes=0.0, length=3):
    """Ticks of counters. A step's reward is its number in its slot, plus 1,000 a slot."""
    taken = np.zeros(slots, int)
    while True:
        tick = empty(1, slots)
        tick.valid[0] = generator.random(slots) >= holes
        tick.observation[0][0, :, 0], tick.next_observation[0][0, :, 0] = (
            taken % length,
            taken % length + 1,
        )
        tick.start[0], tick.truncated[0] = taken % length == 0, taken % length == length - 1
        tick.reward[0] = taken + 1_000 * np.arange(slots)
        taken += tick.valid[0]
        yield tree_map(torch.from_numpy, tick)


def test_a_ring_of_8_on_the_truncating_counter():
    ring, generator = replay.init(SPEC, 8, 1), np.random.default_rng(0)
    for _, tick in zip(range(20), counting(1, generator), strict=False):
        ring = replay.add(ring, tick)
    batch = sample(ring, generator, 6_000)
    assert (batch.next_observation[0] == batch.observation[0] + 1)[batch.valid].all()
    rewards, counts = np.unique(batch.reward[batch.valid], return_counts=True)
    assert rewards.tolist() == [15, 16, 17, 18, 19] and counts.max() < 1.2 * counts.min()


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    st.integers(1, 4),
    st.integers(16, 60),
    st.integers(1, 5),
    st.sampled_from([0, 0.3, 0.8]),
    st.integers(1, 60),
)
def test_windows_are_consecutive_real_steps_also_after_saving(
    tmp_path_factory, slots, capacity, length, holes, ticks
):
    generator, folder = np.random.default_rng(0), tmp_path_factory.mktemp("replay")
    ring, restored = (replay.init(SPEC, capacity, slots) for _ in range(2))
    files = ReplayFiles(ring, "0")
    for index, tick in zip(range(ticks), counting(slots, generator, holes, length), strict=False):
        assign(ring, replay.add(ring, tick))
        if index % 13 == 0:
            files.save(folder)
    ReplayFiles(restored, "0").restore(files.save(folder), folder)
    columns = ring.store.columns
    assert all(torch.equal(columns[k][:-1], restored.store.columns[k][:-1]) for k in files.columns)
    stored = columns["following"][: min(capacity, int(ring.written))] >= 0
    if stored.any():
        batch, unbroken = (
            sample(r, np.random.default_rng(1), 2_000, 4, 2) for r in (restored, ring)
        )
        real, seen = batch.valid | batch.burn_in, batch.observation[0][..., 0]
        assert np.array_equal(batch.valid, unbroken.valid)
        assert np.array_equal(batch.reward[real], unbroken.reward[real])
        # Every stored step is drawn. Only an overwritten one, at most one a slot, is a hole.
        assert set(batch.reward[-1, batch.valid[-1]]) == set(
            columns["reward"][: len(stored)][stored].tolist()
        )
        count = int(stored.sum())
        assert batch.valid[-1].mean() >= (
            1 if ring.written <= capacity else count / (count + slots) - 0.05
        )
        assert not batch.valid[:2].any()
        assert (np.diff(batch.reward, axis=0) == 1)[real[:-1]].all()
        assert (seen == batch.reward % 1_000 % length)[real].all()
        assert (batch.next_observation[0][..., 0] == seen + 1)[real].all()
        assert (batch.start == (seen == 0))[real].all()


def test_frames_are_stored_once_and_a_replay_that_cannot_fit_is_refused_with_one_that_can(
    train, monkeypatch
):
    frames = box(84, 84, 3, low=0, high=255, dtype=np.uint8)
    assert round(row_bytes(Spec(frames, box(1))) * 1e6 / 1e9, 1) == 21.2
    monkeypatch.setattr(sizes, "usable_memory", lambda device: 8 * 10**9)
    with pytest.raises(
        purerl.PurerlError, match=r"21.2 GB for algo.replay_size.*algo.replay_size=(\d+)"
    ) as refusal:
        train("sac", lambda: Anything(frames))
    fitting = int(str(refusal.value).rpartition("=")[2].strip("."))
    assert (
        train(
            {"name": "sac", "replay_size": fitting}, lambda: Anything(frames), total_steps=8
        ).summary["env_steps"]
        == 8
    )


@pytest.mark.parametrize(
    ("settings", "key"),
    [({"env": {"num_envs": 1e9}}, "env.num_envs="), ({"net": {"hidden": [1e6, 1e6]}}, "widths of")],
)
def test_other_sizes_that_cannot_fit_are_refused(train, settings, key):
    with pytest.raises(purerl.PurerlError, match=f"Try {key}"):
        train(**settings)


def test_checkpoints_share_chunks_and_drop_those_that_are_overwritten(train):
    algo = {"name": "sac", "replay_size": 400, "warmup_steps": 10**6}
    run = train(algo, Counter, net=SMALL_NET, total_steps=2_000, checkpoint={"every": 80})
    files = {path.name for path in (run.dir / "checkpoints/replay").iterdir()}
    newest = {name for name, _ in checkpoint(run.dir)["chunks"]}
    assert newest < files
    assert len(files) == len(newest) + 1 <= 6


def test_a_fraction_of_an_update_a_step_adds_up(train):
    algo = {"name": "sac", "warmup_steps": 40, "updates_per_step": 0.03, "batch_size": 8}
    run = train(algo, Counter, net=SMALL_NET, total_steps=440)
    assert checkpoint(run.dir)["teams"]["all"]["state"]["updates"] == 12
