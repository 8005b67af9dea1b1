import json
import sys
from pathlib import Path

import imageio.v2 as imageio
import pytest

import purerl
from purerl.cli import main
from purerl.cli.defaults import CONF
from purerl.config import Experiment
from purerl.runs.folder import RunFolder
from tests.helpers import EAGER, assert_same_bits, command
from tests.tasks import Counter

QUICK = ["total_steps=64", "algo.rollout_steps=8", *EAGER]
RECIPES = sorted(
    str(path.relative_to(CONF / "experiment").with_suffix(""))
    for path in (CONF / "experiment").rglob("*.yaml")
)


@pytest.fixture
def cli(capsys):
    def cli(*arguments):
        main([str(each) for each in arguments])
        return capsys.readouterr().out.strip()

    return cli


@pytest.fixture
def composed(cli):
    def composed(*arguments):
        from omegaconf import OmegaConf

        return Experiment.parse(
            OmegaConf.to_container(OmegaConf.create(cli("train", "--cfg", "job", *arguments)))
        )

    return composed


def test_train_prints_its_folder_and_eval_one_json_object(tmp_path):
    out, err = command("train", *QUICK, "run_dir=mes essais/été (1)")
    assert out == f"{tmp_path}/mes essais/été (1)\n"
    assert err.startswith("starting") and "finished" in err
    assert [path.name for path in tmp_path.iterdir()] == ["mes essais"]
    result = json.loads(command("eval", out.strip(), "--episodes", 7, "--json")[0])
    assert list(result) == ["return_mean", "return_std", "episodes", "cut_off"]
    assert result["episodes"] == 7


def test_the_command_line_and_python_have_the_same_defaults(composed):
    assert composed() == Experiment()
    own = composed("+rewards=tests.algos.test_signals:Constant", "rewards.constant.gamma=0.5")
    assert own.rewards["constant"].gamma == 0.5
    assert composed("algo=sac").algo == purerl.SAC()
    assert list(composed("+rewards=[rnd,curiosity]", "rewards.rnd.strength=2").rewards) == [
        "extrinsic",
        "curiosity",
        "rnd",
    ]


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_recipe_is_a_valid_experiment_of_its_algorithm(composed, recipe):
    demos = ["rewards.gail.demos=me/any-v0"] if recipe == "ppo/gail" else []
    assert composed(f"experiment={recipe}", *demos).algo.name() == recipe.partition("/")[0]


@pytest.mark.parametrize("text", ["1e6", "1_000_000", "1000000", "1.0e+6"])
def test_a_million_however_it_is_written(composed, text):
    Path("mine.yaml").write_text(f"total_steps: {text}\n")
    assert composed(f"total_steps={text}").total_steps == composed("mine.yaml").total_steps == 10**6


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("algo.lrr=3", "Did you mean algo.lr?"),
        ("+algo.lrr=3", "Did you mean lr?"),
        ("algo.gamma=1.5", "less than or equal to 1"),
        ("algo.lr=nan", "finite"),
        ("algo.lr_schedule=liner", "Did you mean linear?"),
        ("algo.batch_size=3", "a setting of algo=sac"),
        ("total_steps=2.5", "fractional part"),
        ("env.id=Cartpole-v1", "Did you mean CartPole-v1?"),
        ("env.id=classic/tictactoe-v2", "Did you mean classic/tictactoe-v3?"),
        ("env.id=nowhere:Maze", "no module nowhere"),
        ("env.id=tests.tasks:Countr", "Did you mean Counter?"),
        ("env.kwargs.size=3", "+env.kwargs.size="),
        ("+env.kwargs.size=3", "takes no argument size"),
        ("env.wrappers=[TimeLimt]", "Did you mean TimeLimit?"),
        ("net.activation=gelu", "'tanh', 'relu' or 'swish'"),
        ("algo=sak", "Did you mean sac?"),
        ("experiment=ppo/hoper", "Did you mean ppo/hopper?"),
        ("rewards.rnd.strength=1", "needs +rewards=rnd"),
        ("+rewards=gail", "gail.demos needs a value"),
        ("cloning.demos=me/none-v0", "no local Minari dataset"),
        ("+self_play=default", "needs a PettingZoo game"),
        ("init_from=nowhere", "nowhere"),
        ("seed=1,2", "--multirun"),
        ("missing.yaml", "no config file"),
        ("MISSING.YAML", "no config file"),
        ("ppo", "as key=value"),
        ("net.hidden=[64,", "quote any that has spaces"),
        ("env=CartPole-v1", "Did you mean env.id=CartPole-v1?"),
        ("env.id=my_envs.py:Maze", "Leave out .py"),
        ("device=gpu", "use cpu, cuda"),
        ("precision=bfloat16", "'float32' or 'bf16'"),
    ],
)
def test_a_mistake_is_refused_with_its_fix_before_anything_is_written(
    cli, tmp_path, argument, message
):
    with pytest.raises(SystemExit) as refusal:
        cli("train", argument)
    assert message in str(refusal.value)
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trian"], "Did you mean train?"),
        (["eval", "nowhere"], "not a run folder"),
        (["resume", "nowhere", "total_steps=["], "left open"),
        (["train", "-m", "seed=range(5,0)"], "no trials"),
    ],
)
def test_a_wrong_command_or_folder_is_named(cli, arguments, message):
    with pytest.raises(SystemExit, match=message):
        cli(*arguments)


def test_a_missing_extra_is_named(cli, monkeypatch):
    run = cli("train", *QUICK)
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(SystemExit, match=r"pip install '\.\[export\]'"):
        cli("export", run)


@pytest.mark.parametrize(
    "how",
    [
        ["mine/own.yaml"],
        ["-cd", "mine", "-cn", "own"],
        ["--config-dir=mine", "experiment=ppo/hopper"],
    ],
)
def test_a_users_yaml_from_windows_gives_the_same_run_and_wins_over_a_packaged_one(cli, how):
    text = "# @package _global_\n# Réglages\nalgo:\n  name: a2c\n  lr: 1e-2\nseed: 3\n"
    Path("mine/experiment/ppo").mkdir(parents=True)
    for name in ("own", "experiment/ppo/hopper"):
        Path(f"mine/{name}.yaml").write_text(text, "utf-8-sig", newline="\r\n")
    assert_same_bits(
        cli("train", *how, *QUICK), cli("train", "algo=a2c", "algo.lr=0.01", "seed=3", *QUICK)
    )


def test_a_runs_own_config_repeats_it(cli):
    first = cli(
        "train", "algo=sac", "algo.warmup_steps=56", "net.hidden=[8]", "+rewards=rnd", *QUICK
    )
    assert_same_bits(first, cli("train", f"{first}/config.yaml", "run_dir=again"))


@pytest.mark.parametrize(("episodes", "copies"), [(1, 8), (7, 3), (40, 1)])
def test_evaluation_ends_with_any_number_of_copies(train, episodes, copies):
    run = train("a2c", {"id": Counter, "kwargs": {"length": -1}, "num_envs": copies}, total_steps=1)
    result = purerl.evaluate(run.dir, episodes, eval={"max_steps": 9})
    assert result == {"return_mean": 9, "return_std": 0, "episodes": episodes, "cut_off": episodes}


class Uneven(Counter):
    def reset(self, *, seed=None, options=None):
        first = super().reset(seed=seed)
        self.length = self.np_random.choice([1, 41])
        return first


def test_evaluation_does_not_favour_short_episodes(train):
    run = train("a2c", {"id": Uneven, "num_envs": 400}, total_steps=1)
    assert purerl.evaluate(run.dir, 400, env=Uneven)["return_mean"] == pytest.approx(21, abs=3)


def test_play_writes_a_video_or_opens_a_window(cli, monkeypatch):
    run = cli("train", *QUICK)
    steps = float(cli("play", run, "--video", "out.mp4", "--sample").split()[1])
    with imageio.get_reader("out.mp4") as video:
        assert (video.count_frames(), video.get_data(0).shape) == (steps, (400, 600, 3))
    assert cli("play", run).endswith("over 1 episodes")
    for name in ("SDL_VIDEODRIVER", "DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(SystemExit, match="--video"):
        cli("play", run)


@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        ("outside", "observation is outside its space: 7.0"),
        ("nan_sight", "observation holds NaN"),
        ("nan_reward", "reward is NaN"),
        ("unseeded", "seed is ignored"),
        ("endless", "No episode ended in 300 steps"),
    ],
)
def test_check_finds_each_fault_and_no_other(cli, capsys, fault, finding):
    with pytest.raises(SystemExit, match="has faults"):
        cli(
            "check", "env.id=tests.tasks:Faulty", f"+env.kwargs.fault={fault}", "eval.max_steps=300"
        )
    (line,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("FAULT")]
    assert finding in line


def test_check_rehearses_a_sound_setup_and_leaves_nothing_behind(cli, tmp_path):
    out = cli("check", "env.id=tests.tasks:Faulty", "algo=sac", "net.hidden=[8]", "compile=false")
    assert all(
        step in out for step in ("memory: about", "steps/s", "resume to step", "export to ONNX")
    )
    assert list(tmp_path.iterdir()) == []


def test_check_meets_an_export_that_would_fail(cli):
    with pytest.raises(SystemExit, match="differs from the Python policy"):
        cli("check", "net.encoder=tests.modules:BatchDependent", "env.id=Pendulum-v1", *QUICK)


def test_the_saved_config_is_resolved(cli):
    config = RunFolder(cli("train", *QUICK, "seed=${algo.epochs}")).read_config()
    assert (config["seed"], config["net"]["hidden"], config["algo"]["name"]) == (4, [64, 64], "ppo")
