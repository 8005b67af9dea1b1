import csv
import math
import shutil
import subprocess
import sys

import matplotlib
import numpy as np
import pytest
from matplotlib.text import Text

from purerl.core.errors import PurerlError
from purerl.runs.folder import RunFolder
from purerl.tools.report import report
from purerl.tools.report.curves import choose_metric, learning_curve
from purerl.tools.report.figure import _draw
from purerl.tools.report.ranking import rank
from purerl.tools.report.reading import read_runs
from purerl.tools.report.statistics import estimate


def write_run(path, final=None, *, seed=0, algo=(), env=(), rows=None, config=(), **summary):
    """A finished run whose training return climbs from 10 to 20, unless told otherwise."""
    folder = RunFolder(path)
    folder.path.mkdir(parents=True)
    folder.write_config(
        {
            "algo": {"name": "ppo", "lr": 0.001, **dict(algo)},
            "env": {"id": "CartPole-v1", "kwargs": {}, **dict(env)},
            "seed": seed,
            "run_dir": str(path),
            **dict(config),
        }
    )
    for row in training({100: 10.0, 200: 20.0}) if rows is None else rows:
        folder.append_metrics(row)
    folder.write_summary({"status": "finished", "env_steps": 200, "eval_return": final, **summary})
    return folder


def write_seeds(root, lr, finals):
    """One run for each final return. None is a seed that failed."""
    for seed, final in enumerate(finals):
        outcome = {"status": "failed", "error": "loss is NaN"} if final is None else {}
        write_run(root / f"{lr}-{seed}", final, seed=seed, algo={"lr": lr}, **outcome)


def training(returns):
    return [{"env_steps": steps, "episode/return": value} for steps, value in returns.items()]


def rankings(path):
    return rank(read_runs(path)[0])


def scores(path):
    (ranking,) = rankings(path)
    return [(entry.label, entry.iqm) for entry in ranking.entries if entry.rank]


def curve(path):
    (ranking,) = rankings(path)
    return learning_curve(ranking.runs, "episode/return", ranking.worst)


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_interval_matches_a_plain_bootstrap():
    generator = np.random.default_rng(1)
    returns = generator.normal(size=20)
    resampled = np.sort(generator.choice(returns, size=(20_000, 20)), axis=1)[:, 5:15].mean(axis=1)
    iqm, low, high = estimate(returns[:, None])
    assert iqm.item() == pytest.approx(np.sort(returns)[5:15].mean())
    assert [low.item(), high.item()] == pytest.approx(
        np.percentile(resampled, [2.5, 97.5]), abs=0.03
    )


def test_one_seed_has_no_interval():
    np.testing.assert_equal(tuple(estimate(np.array([[3.0]]))), ([3.0], [np.nan], [np.nan]))


def test_neither_a_lucky_seed_nor_a_best_checkpoint_wins(tmp_path):
    write_seeds(tmp_path, 1, [30, 40, 50, 9000])
    write_seeds(tmp_path, 2, [60, 60, 60, 60])
    write_run(tmp_path / "fell", 25, algo={"lr": 3}, best_eval_return=9999)
    assert scores(tmp_path) == [("algo.lr=2", 60), ("algo.lr=1", 45), ("algo.lr=3", 25)]


def test_a_failed_seed_is_shown_and_counts_as_the_lowest_return_seen(tmp_path, capsys):
    write_seeds(tmp_path, 1, [500, None])
    write_seeds(tmp_path, 2, [490, 490])
    assert scores(tmp_path) == [("algo.lr=2", 490), ("algo.lr=1", 255)]
    report(tmp_path)
    printed = capsys.readouterr().out
    assert "1 failed" in printed
    assert "1-1 (seed 1, failed): loss is NaN" in printed


@pytest.mark.parametrize("final", [math.nan, math.inf, -math.inf, None])
def test_a_setting_with_no_finite_return_comes_last(tmp_path, final):
    write_seeds(tmp_path, 1, [final, final])
    write_seeds(tmp_path, 2, [-300, -200])
    (ranking,) = rankings(tmp_path)
    assert [(entry.label, entry.rank, entry.failures) for entry in ranking.entries] == [
        ("algo.lr=2", 1, 0),
        ("algo.lr=1", None, 2),
    ]


def test_a_tie_goes_to_the_setting_with_fewer_failures(tmp_path):
    write_seeds(tmp_path, 1, [500, 500, 500, None])
    write_seeds(tmp_path, 2, [500, 500, 500, 500])
    assert scores(tmp_path) == [("algo.lr=2", 500), ("algo.lr=1", 500)]


EVALUATIONS = [{"env_steps": 100, "eval/return": 90.0}, {"env_steps": 200, "eval/return": 40.0}]


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        ({"final": 0.0, "rows": EVALUATIONS}, (0, "final eval")),
        ({"rows": EVALUATIONS, "train_return": 15.0}, (40, "latest eval")),
        ({"train_return": 15.0}, (15, "training")),
        ({}, (20, "training")),
        ({"rows": []}, (None, "")),
    ],
)
def test_the_return_comes_from_the_best_evidence(tmp_path, run, expected):
    write_run(tmp_path / "run", **run)
    (run,), _ = read_runs(tmp_path)
    assert (run.final_return, run.source) == expected


def test_a_single_live_run(tmp_path, capsys):
    folder = write_run(tmp_path / "run", status="interrupted", env_steps=0)
    with folder.metrics_file.open("a") as file:
        file.write('{"env_steps": 300, "epis')
    with folder.claimed():
        report(folder.path)
    printed = capsys.readouterr().out
    assert all(text in printed for text in ["1 running", "training", "Provisional"])
    (row,) = read_csv(folder.path / "report" / "runs.csv")
    assert (row["run"], row["env_steps"], row["return"]) == ("run", "200", "20.0")


def test_a_queued_trial_is_shown_but_not_scored(tmp_path):
    write_run(tmp_path / "done", 50)
    write_run(tmp_path / "next", seed=1, rows=[], status="interrupted", env_steps=0)
    (entry,) = rankings(tmp_path)[0].entries
    assert (entry.iqm, entry.seeds_counted, entry.provisional) == (50, 1, True)
    assert [run.status for run in entry.runs] == ["finished", "queued"]


def test_a_sweep_with_no_returns_yet(tmp_path):
    write_run(tmp_path / "queued", rows=[], status="interrupted", env_steps=0)
    write_run(tmp_path / "failed", seed=1, rows=[], status="failed", env_steps=0)
    report(tmp_path)
    (row,) = read_csv(tmp_path / "report" / "ranking.csv")
    assert (row["rank"], row["return_iqm"], row["seeds_failed"]) == ("", "", "1")


def test_bookkeeping_does_not_split_a_setting_and_a_repeated_seed_is_named(tmp_path, capsys):
    write_run(tmp_path / "a", 30, config={"threads": 1, "wandb": {"mode": "online"}})
    write_run(tmp_path / "b", 50, config={"max_seconds": 5, "log": {"every": 2}})
    assert scores(tmp_path) == [("ppo", 40)]
    report(tmp_path)
    assert "same seed" in capsys.readouterr().out


def test_labels_leave_out_what_follows_from_the_algorithm(tmp_path):
    write_run(tmp_path / "a", 3, algo={"clip": 0.1})
    write_run(tmp_path / "b", 2, algo={"clip": 0.2})
    write_run(tmp_path / "c", 1, algo={"name": "sac", "lr": 0.5, "batch_size": 256})
    assert scores(tmp_path) == [("ppo, algo.clip=0.1", 3), ("ppo, algo.clip=0.2", 2), ("sac", 1)]


def test_each_environment_has_its_own_ranking_and_panel(tmp_path):
    write_run(tmp_path / "a", 500)
    write_run(tmp_path / "b", -150, env={"id": "Pendulum-v1"})
    both = rankings(tmp_path)
    assert [(each.entries[0].rank, each.worst) for each in both] == [(1, 10), (1, -150)]
    titles = [axes.get_title() for axes in _draw(both).axes if axes.axison]
    assert titles == ["CartPole-v1", "Pendulum-v1"]


def test_nested_runs_are_found_once_and_other_configs_are_not_runs(tmp_path):
    run = write_run(tmp_path / "deep" / "er" / "run", 1)
    for other in (tmp_path / ".hydra", run.path / "wandb"):
        other.mkdir()
        shutil.copy(run.config_file, other)
    (tmp_path / "loop").symlink_to(tmp_path)
    runs, skipped = read_runs(tmp_path)
    assert ([run.name for run in runs], skipped) == (["deep/er/run"], [])


@pytest.mark.parametrize("content", [b"{[\n", b"\xff\xfe\x00\n", b"[1]\n", b'{"env_steps": "x"}\n'])
@pytest.mark.parametrize("file", ["config.yaml", "metrics.jsonl", "summary.json"])
def test_a_damaged_run_is_named_and_the_rest_are_ranked(tmp_path, file, content):
    write_run(tmp_path / "whole", 50)
    (write_run(tmp_path / "broken", 30, seed=1).path / file).write_bytes(content)
    runs, skipped = read_runs(tmp_path)
    assert len(skipped) + sum(bool(run.problem) for run in runs) == 1
    # Without its metrics, a run still has its final return.
    assert scores(tmp_path) == [("ppo", 40 if file == "metrics.jsonl" else 50)]


def test_a_config_is_never_executed(tmp_path, capsys):
    write_run(tmp_path / "whole", 50, env={"id": "no_such_module:Maze"})
    write_run(tmp_path / "tagged").config_file.write_text("env: !!python/name:math.pi ''")
    report(tmp_path)
    printed = capsys.readouterr().out
    assert "no_such_module:Maze" in printed
    assert "tagged is left out" in printed


def test_wrong_paths_name_the_cause_and_the_fix(tmp_path):
    with pytest.raises(PurerlError, match=r"does not exist\. Give the run_dir"):
        report(tmp_path / "missing")
    with pytest.raises(PurerlError, match="holds no readable run"):
        report(tmp_path)
    assert not list(tmp_path.iterdir())
    run = write_run(tmp_path / "run", 1)
    with pytest.raises(PurerlError, match="is a file"):
        report(run.config_file)
    with pytest.raises(PurerlError, match="--output"):
        report(run.path, run.config_file)


def test_names_stay_text(tmp_path, capsys):
    names = ["=1+1", "@cell", "-a1", "+a1", "_hidden", r"$\broken{$", "[/bold]:smile:", "\x1b[2J"]
    for index, name in enumerate(names):
        write_run(tmp_path / f"={index}", -1.5 - index, algo={"name": name})
    report(tmp_path)

    shown = [*names[:-1], r"\x1b[2J"]
    printed = capsys.readouterr().out
    assert all(name in printed for name in shown)
    rows = read_csv(tmp_path / "report" / "runs.csv")
    assert [row["setting"] for row in rows] == [f"'{name}" for name in shown[:4]] + shown[4:]
    assert (rows[0]["run"], rows[0]["return"]) == ("'=0", "-1.5")
    drawn = "\n".join(text.get_text() for text in _draw(rankings(tmp_path)).axes[1].findobj(Text))
    assert all(name in drawn for name in shown)


def test_a_negative_setting_stays_a_number(tmp_path):
    write_seeds(tmp_path, -1e-5, [2])
    write_seeds(tmp_path, -3, [1])
    report(tmp_path)
    rows = read_csv(tmp_path / "report" / "ranking.csv")
    assert [float(row["algo.lr"]) for row in rows] == [-1e-5, -3]


def test_curves_align_seeds_that_logged_at_different_steps(tmp_path):
    write_run(tmp_path / "a", rows=training({100: 1, 300: 3}))
    write_run(tmp_path / "b", seed=1, rows=training({100: 3, 200: 4, 300: 5}))
    steps, returns, _ = curve(tmp_path)
    assert (steps.tolist(), returns.iqm.tolist()) == ([100, 200, 300], [2, 3, 4])


@pytest.mark.parametrize(
    ("status", "end", "complete"),
    [("failed", 50, True), ("interrupted", 90, False), ("finished", 55, True)],
)
def test_a_curve_past_the_end_of_one_seed(tmp_path, status, end, complete):
    write_run(tmp_path / "long", rows=training({100: 10, 200: 20, 300: 90}))
    write_run(tmp_path / "short", seed=1, status=status)
    drawn = curve(tmp_path)
    assert drawn.returns.iqm.tolist() == [10, 20, end]
    assert drawn.complete.tolist() == [True, True, complete]


def test_a_long_curve_is_averaged_over_episodes(tmp_path):
    rows = [
        {"env_steps": step, "episode/return": 4 * (step % 2), "episode/count": 3 - 2 * (step % 2)}
        for step in range(400)
    ]
    write_run(tmp_path / "run", rows=rows)
    assert curve(tmp_path).returns.iqm.tolist() == [1] * 100


@pytest.mark.parametrize(("evaluations", "metric"), [(1, "episode/return"), (5, "eval/return")])
def test_evaluation_is_drawn_if_there_is_enough_of_it(tmp_path, evaluations, metric):
    rows = [{"env_steps": n, "episode/return": 1, "eval/return": 2} for n in range(evaluations)]
    write_run(tmp_path / "run", rows=rows)
    assert choose_metric(read_runs(tmp_path)[0]) == metric


def test_sixty_settings_are_all_drawn_under_a_short_legend(tmp_path):
    for lr in range(60):
        write_seeds(tmp_path, lr, [lr])
    plot, legend = _draw(rankings(tmp_path)).axes
    captions = [text.get_text() for text in legend.get_legend().get_texts()]
    assert len(plot.lines) == 60
    assert (captions[0], captions[5:]) == ("1. algo.lr=59 (1 seed)", ["55 more, ranked lower"])


def test_another_process_writes_the_same_bytes_without_torch_or_pyplot(tmp_path):
    write_seeds(tmp_path / "sweep", 1, [30, 45, None])
    write_seeds(tmp_path / "sweep", 2, [35, 40, 70])
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30}):
        report(tmp_path / "sweep", tmp_path / "first")
        assert matplotlib.rcParams["font.size"] == 30
    script = (
        "import pathlib, sys; from purerl.tools.report import report\n"
        "report(pathlib.Path(sys.argv[1]))\n"
        "assert not {'torch', 'gymnasium', 'matplotlib.pyplot'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "sweep"], check=True)

    first = {file.name: file.read_bytes() for file in (tmp_path / "first").iterdir()}
    assert sorted(first) == ["curves.pdf", "curves.png", "ranking.csv", "runs.csv"]
    assert first == {name: (tmp_path / "sweep" / "report" / name).read_bytes() for name in first}
