"""Finding each trial's folder in a sweep's, by its settings, its values and the user's code."""

import contextlib
import secrets
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from purerl.core.errors import PurerlError
from purerl.core.fingerprints import digest
from purerl.runs.folder import RunFolder
from purerl.runs.provenance import EPISODE_LIMIT, Provenance, differences, flat_settings, listed
from purerl.training.run import slug

RETRAINED = "so they are kept as they are and trained again."


class Identity(NamedTuple):
    settings: dict[str, Any]
    provenance: Provenance

    @property
    def key(self) -> str:
        return digest(self.settings, self.provenance.values, self.provenance.code)

    @property
    def name(self) -> str:
        return digest(self.settings, self.provenance.values)


class Request(NamedTuple):
    identity: Identity
    label: str
    accept_edits: bool


def find_folders(
    sweep: Path, requests: Sequence[Request], note: Callable[[str], None]
) -> list[RunFolder]:
    """For each of these distinct trials, the folder that holds it or else a new one."""
    if RunFolder(sweep).exists():
        raise PurerlError(f"{sweep} holds a single run. Choose another run_dir for the sweep.")
    saved = _saved_trials(sweep)
    recorded = [path for path in saved if saved[path].provenance.recorded]
    exact = {saved[path].key: path for path in sorted(recorded, key=_steps)}
    paths = [exact.get(request.identity.key) for request in requests]
    spare = _Spare({path: saved[path] for path in sorted(saved.keys() - set(paths))}, requests)
    for index, (request, path) in enumerate(zip(requests, paths, strict=True)):
        if path is None or request.accept_edits:
            paths[index] = spare.take(request, path) or path
    for message, count in spare.news.items():
        note(f"{count} of the trials in {sweep} {message}")
    taken = {*saved, *paths}
    return [
        RunFolder(path or _new_folder(sweep, request, taken))
        for path, request in zip(paths, requests, strict=True)
    ]


def _saved_trials(sweep: Path) -> dict[Path, Identity]:
    saved = {}
    for path in sorted(sweep.glob("[!.]*/config.yaml")):
        folder = RunFolder(path.parent)
        with contextlib.suppress(PurerlError):  # A damaged folder is left as it is.
            config = folder.read_config()
            saved[folder.path] = Identity(flat_settings(config), Provenance.read(folder, config))
    return saved


def _steps(path: Path) -> int:
    with contextlib.suppress(PurerlError):
        return int(RunFolder(path).read_summary().get("env_steps", 0))
    return 0


def _new_folder(sweep: Path, request: Request, taken: set[Any]) -> Path:
    key, label = request.identity.key, slug(request.label) or "trial"
    while (path := sweep / f"{label}-{key[:10]}") in taken or RunFolder(path).exists():
        key = digest(key)
    return path


class _Spare:
    """Saved trials that no request matches exactly, and what the user should hear of them."""

    def __init__(self, saved: dict[Path, Identity], requests: Sequence[Request]) -> None:
        self.news: Counter[str] = Counter()
        self.by_seed: dict[Any, dict[Path, Identity]] = defaultdict(dict)
        for path, own in saved.items():
            self.by_seed[own.settings.get("seed")][path] = own
        self.namesakes = Counter(each.identity.name for each in requests)
        self.alike = Counter(digest(each.identity.settings) for each in requests)

    def take(self, request: Request, begun: Path | None) -> Path | None:
        """`begun` is where the trial was started again, before its edits were accepted."""
        new = request.identity
        spare = self.by_seed[new.settings["seed"]]
        changes = {path: _changed_defaults(old, new) for path, old in spare.items()}
        same = [path for path, changed in changes.items() if changed == []]
        # Several lambdas go by one name, so where there are several, each is known by its code.
        lambdas = {path: _lambdas(spare[path]) for path in same}
        if self.namesakes[new.name] > 1 or len(set(lambdas.values())) > 1:
            same = [
                p for p in same if lambdas[p] == _lambdas(new) or not spare[p].provenance.recorded
            ]
        if not same:
            path = next((path for path, changed in changes.items() if changed), None)
            if path and not begun:
                old, then = spare[path]
                again = " ".join(f"{key}={_override(old[key])}" for key in changes[path] or ())
                again += " accept_edits=true" * (then.recorded and then.code != new.provenance.code)
                cause = "were trained with defaults that have since changed"
                self.news[f"{cause}, {RETRAINED} To go on with them, stop and add: {again}"] += 1
            return None
        path = max(same, key=_steps)
        if begun and _steps(begun) >= _steps(path):
            return None
        if not self._can_continue(RunFolder(path), spare[path], request, len(same)):
            return None
        if spare.pop(path).provenance != new.provenance:
            new.provenance.write(RunFolder(path))
        if begun:  # Reports pass over it, where they would count its seed twice.
            begun.rename(begun.with_name(f".replaced-{secrets.token_hex(4)}-{begun.name}"))
        return path

    def _can_continue(self, folder: RunFolder, old: Identity, request: Request, count: int) -> bool:
        new = request.identity.provenance
        # Without a record, nothing tells which of several arrays or functions this one had.
        is_clear = (
            old.provenance.recorded or self.alike[digest(request.identity.settings)] == count == 1
        )
        if not folder.checkpoints.exists() and not folder.read_metrics():
            return is_clear and not folder.is_running()  # It has nothing to lose.
        if old.provenance.recorded:
            if not (edits := differences(old.provenance.code, new.code)):
                return True
            cause = f"were trained before a change to {listed(edits)}"
        else:
            if is_clear and not any(".kwargs." in key or "demos" in key for key in new.values):
                if any(":" in name for name in new.code):
                    self.news["have no record of your code, which is taken to be the same."] += 1
                return True
            cause = f"have no record of {listed(list(new.values or new.code))}"
        if request.accept_edits and is_clear:
            return True
        choice = " If their results still hold, stop and add accept_edits=true." * is_clear
        self.news[f"{cause}, {RETRAINED}{choice}"] += 1
        return False


def _changed_defaults(old: Identity, new: Identity) -> list[str] | None:
    """The settings whose default has changed since `old`, or `None` if that is another trial."""
    if old.provenance.recorded and old.provenance.values != new.provenance.values:
        return None
    chosen = new.settings.keys() - new.provenance.defaults
    if any(old.settings.get(key) != new.settings[key] for key in chosen):
        return None
    changed = []
    for key in differences(old.settings, new.settings):
        sides = [side for side in (old, new) if key in side.settings]
        if any(key not in side.provenance.defaults for side in sides):
            return None
        # The limit changes no weight, and a score that it has cut is taken again.
        if len(sides) == 2 and key != EPISODE_LIMIT:
            changed.append(key)
        elif len(sides) == 1 and not key.startswith("algo."):
            return None
    return changed


def _lambdas(identity: Identity) -> str:
    return digest({k: v for k, v in identity.provenance.code.items() if "<" in k})


def _override(value: Any) -> str:
    return "null" if value is None else str(value).replace(" ", "")
