import numpy as np
import pytest

import purerl
from purerl.training.selfplay import expected_score
from tests.games import Quiz, Relay, Staggered
from tests.helpers import SMALL_NET, assert_same_bits, checkpoint, collected, command, metrics

TIC_TAC_TOE = {"id": "classic/tictactoe-v3", "num_envs": 16}
FLAT = {"image_layout": "flat", "hidden": [32]}


def transitions(rollout, slot):
    columns = (
        rollout.observation[0][..., 0],
        rollout.next_observation[0][..., 0],
        rollout.reward,
        rollout.terminated,
    )
    return np.stack(columns, -1)[rollout.valid[:, slot], slot].tolist()


def test_agents_that_finish_early_leave_holes(tmp_path):
    rollout = collected(
        tmp_path, algo={"rollout_steps": 6}, env={"id": Staggered, "num_envs": 1}
    ).rollouts[0]
    assert rollout.valid.T.astype(int).tolist() == [[1, 0, 0] * 2, [1, 1, 0] * 2, [1, 1, 1] * 2]
    assert [(a, b, end) for a, b, _, end in transitions(rollout, 1)] == [(0, 1, 0), (1, 2, 1)] * 2
    assert (rollout.reward == rollout.action[..., 0])[rollout.valid].all()


def test_a_transition_runs_from_a_move_to_the_next_turn_and_the_loser_sees_its_reward(tmp_path):
    rollout = collected(
        tmp_path, algo={"rollout_steps": 6}, env={"id": Relay, "num_envs": 1}
    ).rollouts[0]
    assert transitions(rollout, 0) == [[0, 2, 0, 0], [2, 3, 1, 1]] * 2
    assert transitions(rollout, 1) == [[1, 3, -1, 1]] * 2
    assert rollout.action[1, 1] == rollout.action[2, 1]  # It is held while the agent waits.


def test_in_self_play_the_learner_takes_each_seat_in_turn_and_has_no_holes(tmp_path):
    learner = collected(
        tmp_path, algo={"rollout_steps": 6}, env={"id": Relay, "num_envs": 1}, self_play={}
    )
    assert sorted(transitions(learner.rollouts[0], 0)) == sorted(
        [[0, 2, 0, 0], [2, 3, 1, 1], [1, 3, -1, 1]] * 2
    )


@pytest.mark.parametrize(
    "algo",
    [
        {"lr": 0.01, "rollout_steps": 12},
        {"name": "sac", "lr": 0.01, "alpha": 0.1, "warmup_steps": 100, "updates_per_step": 0.1},
    ],
)
def test_agents_learn_one_shared_policy(train, algo):
    assert train(algo, Staggered, net=SMALL_NET, total_steps=800, eval={"episodes": 2}).score == 2


def test_teams_with_different_spaces_both_learn_and_meet_another_run(train):
    settings = {
        "net": SMALL_NET,
        "self_play": {"team_change": 512, "save_steps": 256, "swap_steps": 128},
    }
    run = train({"lr": 0.01, "rollout_steps": 16}, Quiz, total_steps=3_072, **settings)
    assert [purerl.load(run.dir, team="red").act(digit)[0] for digit in range(3)] == [0, 1, 2]
    assert all(
        purerl.load(run.dir, team="blue").act(np.float32([sign]))[0] * sign > 0 for sign in (-1, 1)
    )
    assert {"red/self_play/elo", "blue/self_play/elo"} <= set(metrics(run.dir)[-1])
    assert purerl.evaluate(run.dir, team="red", opponent=run.dir)["seats"] == {
        "red_0": {"wins": 0, "draws": 10, "losses": 0}
    }
    out, _ = command("eval", run.dir, "--team", "blue", "--episodes", 40)
    assert out.strip().endswith("0 lost")
    with pytest.raises(purerl.PurerlError, match="red and blue"):
        purerl.load(run.dir)


def test_different_spaces_cannot_share_a_policy(train):
    with pytest.raises(purerl.PurerlError, match="blue_0's observation is Box"):
        train("ppo", Quiz)


@pytest.mark.parametrize(
    "algo",
    [
        {"rollout_steps": 4},
        {"name": "sac", "warmup_steps": 32, "batch_size": 16, "updates_per_step": 0.05},
    ],
)
def test_the_pool_and_the_open_games_survive_a_resume(train, algo):
    settings = {
        "net": FLAT | {"memory": 4, "sequence_length": 2, "burn_in": 1},
        "normalize": {"observations": True},
        "self_play": {"save_steps": 64, "swap_steps": 64, "window": 3},
    }
    unbroken, broken = (
        train(algo, TIC_TAC_TOE, total_steps=steps, **settings) for steps in (512, 256)
    )
    purerl.resume(broken.dir, total_steps=512)
    assert_same_bits(unbroken.dir, broken.dir)
    first, second = (checkpoint(run.dir)["teams"]["all"]["self_play"] for run in (unbroken, broken))
    assert len(first["pool"]) == 3
    assert [each["elo"] for each in (first, *first["pool"])] == [
        each["elo"] for each in (second, *second["pool"])
    ]


def test_members_change_teams_on_their_own():
    trials = [
        {"self_play": {"team_change": change}, "seed": seed}
        for change in (128, 10**6)
        for seed in (0, 1)
    ]
    trials = [trials[k] for k in (0, 2, 1, 3)]
    runs = purerl.train_many(
        trials, algo={"rollout_steps": 8}, env=Quiz, net=SMALL_NET, total_steps=512, compile=False
    )
    assert [checkpoint(run.dir)["teams"]["blue"]["state"]["updates"] > 0 for run in runs] == [
        True,
        False,
    ] * 2


def test_elo_expects_ten_to_one_at_400_points():
    assert expected_score(1600, 1200) == pytest.approx(10 / 11)


@pytest.mark.slow
def test_self_play_raises_elo_and_beats_a_random_player_from_both_seats(train):
    self_play = {"save_steps": 2_000, "swap_steps": 512, "latest_ratio": 0.2}
    run = train(
        {"lr": 0.005, "rollout_steps": 32},
        TIC_TAC_TOE,
        net=FLAT,
        self_play=self_play,
        total_steps=20_000,
    )
    assert metrics(run.dir)[-1]["self_play/elo"] > 1_230
    seats = purerl.evaluate(run.dir, 200)["seats"]
    assert [counts["wins"] > 2 * counts["losses"] for counts in seats.values()] == [True, True]
