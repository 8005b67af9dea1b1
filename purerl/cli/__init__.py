"""The `purerl` command. Each subcommand imports what it needs, so that `--help` is instant."""

import argparse
import atexit
import contextlib
import gc
import json
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import purerl
from purerl.core.errors import PurerlError, suggestion
from purerl.system.allocator import keep_freed_memory

COMPOSED = {
    "train": "train a run, or a sweep with -m (see purerl train --help)",
    "check": "try an environment and the whole training path for a few seconds",
    "bench": "time each kernel, eager against compiled (train's settings, --members N ..., --json)",
}
"""Commands whose arguments are Hydra's."""


def main(arguments: Sequence[str] | None = None) -> None:
    atexit.register(gc.freeze)  # The last collection of torch's objects would take half a second.
    if arguments is None:  # The process is the command's own.
        keep_freed_memory()
    try:
        _dispatch(list(sys.argv[1:] if arguments is None else arguments))
    except PurerlError as error:
        sys.exit(f"purerl: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _dispatch(arguments: list[str]) -> None:
    parser, commands = _parser()
    if arguments and not arguments[0].startswith("-") and arguments[0] not in commands:
        raise PurerlError(
            f"There is no command {arguments[0]}. {suggestion(arguments[0], commands)}"
        )
    if arguments and arguments[0] in COMPOSED:
        from purerl.cli.training import run_composed

        own = argparse.ArgumentParser(f"purerl {arguments[0]}", add_help=False, allow_abbrev=False)
        if arguments[0] == "bench":
            own.add_argument("--members", type=_positive, nargs="+", default=[1])
            own.add_argument("--json", action="store_true")
        settings = [each for each in arguments[1:] if "=" in each and not each.startswith("-")]
        flags, rest = own.parse_known_args([each for each in arguments[1:] if each not in settings])
        return run_composed(
            arguments[0], [*rest, *settings] if vars(flags) else arguments[1:], flags
        )
    parsed, rest = parser.parse_known_args(arguments)
    options = vars(parsed)
    command = options.pop("command")
    given = [*options.pop("settings", ()), *rest]
    if odd := [
        each for each in given if "=" not in each or each.startswith("-") or command == "report"
    ]:
        parser.error(f"unrecognized arguments: {' '.join(odd)}")
    if command == "report":
        from purerl.tools.report import report

        return report(options["path"], options["output"])
    return _use_run(command, options | _settings(given))


def _use_run(command: str, options: dict[str, Any]) -> None:
    as_json = options.pop("json", False)
    # Environments and their libraries print too, and the result should stand alone.
    with contextlib.redirect_stdout(sys.stderr):
        result = getattr(purerl, "evaluate" if command == "eval" else command)(**options)
    if command == "resume":
        print(result.dir)
    elif as_json:
        print(json.dumps(result))
    elif isinstance(result, dict):
        cut_off = f", {result['cut_off']} cut off" if result["cut_off"] else ""
        print(
            f"return {result['return_mean']:.6g} ± {result['return_std']:.3g} over "
            f"{result['episodes']} episodes{cut_off}"
        )
        for seat, counts in result.get("seats", {}).items():
            print(
                f"as {seat}: {counts['wins']} won, {counts['draws']} drawn, {counts['losses']} lost"
            )
    else:
        print(result)


def _settings(overrides: list[str]) -> dict[str, Any]:
    from omegaconf import OmegaConf
    from yaml import YAMLError

    try:
        settings = OmegaConf.from_dotlist([each.lstrip("+") for each in overrides])
    except YAMLError:
        raise PurerlError(
            f"Cannot read {' '.join(overrides)}. Is a bracket or quote left open?"
        ) from None
    nested: Any = OmegaConf.to_container(settings)
    return dict(nested)


def _positive(text: str) -> int:
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _parser() -> tuple[argparse.ArgumentParser, list[str]]:
    parser = argparse.ArgumentParser("purerl", description=purerl.__doc__)
    parser.add_argument("--version", action="version", version=version("purerl"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, purpose in COMPOSED.items():
        commands.add_parser(name, help=purpose)

    def on_run(name: str, purpose: str, *, episodes: int = 0) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=purpose, description=purpose)
        command.add_argument("run_dir", metavar="RUN")
        command.add_argument(
            "settings", nargs="*", metavar="KEY=VALUE", help="settings to change or give again"
        )
        if name != "resume":
            command.add_argument(
                "--policy",
                dest="which",
                choices=["last", "best"],
                default="last",
                help="default: last",
            )
            command.add_argument(
                "--best",
                dest="which",
                action="store_const",
                const="best",
                help="same as --policy best",
            )
            command.add_argument("--team", help="for a game whose teams have policies of their own")
        if episodes:
            command.add_argument(
                "--episodes", type=_positive, default=episodes, help=f"default: {episodes}"
            )
            command.add_argument(
                "--sample", dest="deterministic", action="store_false", help="sample actions"
            )
            command.add_argument("--seed", type=int, default=0)
            command.add_argument(
                "--opponent", default="random", help="in self-play: random, or a run folder"
            )
        return command

    on_run("resume", "continue a run, also to a larger total_steps")
    on_run("eval", "score a policy", episodes=10).add_argument(
        "--json", action="store_true", help="print one JSON object"
    )
    on_run("play", "watch a policy", episodes=1).add_argument(
        "--video", help="write this file and open no window"
    )
    record = on_run("record", "write episodes as a Minari dataset", episodes=50)
    record.add_argument("--dataset", required=True, help="an id such as me/expert-v0")
    export = on_run("export", "write a policy as one ONNX file")
    export.add_argument("--output", help="default: policy.onnx in the run folder")
    export.add_argument("--layout", choices=["default", "unity"], default="default")
    report = commands.add_parser("report", help="rank and plot a sweep or a run")
    report.add_argument("path", type=Path, metavar="FOLDER")
    report.add_argument("--output", type=Path, help="default: report/ in the folder")
    return parser, list(commands.choices)
