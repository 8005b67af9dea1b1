"""The manual's `python` and `bash` blocks run, in order. A block that begins `# file:` is saved."""

import functools
import importlib
import json
import re
import shlex
from pathlib import Path

import pytest

import purerl
from purerl import api
from purerl.cli import main

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```(python|bash|yaml)\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    path
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if BLOCK.search(path.read_text())
]
SHORT = ["total_steps=1024", "compile=false", "eval.episodes=1"]


def shortened(words):
    """Commands train briefly and eagerly."""
    return {
        "train": [*words, *SHORT],
        "check": [*words, *SHORT[1:]],
        "resume": [*words, "total_steps=2048"],
    }.get(words[0], words)


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_a_pages_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("train", "train_many"):  # Snippets run whole, and compile only where they ask to.
        eager = functools.partial(getattr(api, name), compile=False)
        monkeypatch.setattr(purerl, name, eager, raising=False)
    monkeypatch.setattr("purerl.tools.bench.COMPILERS", {})
    names = {"__name__": "example"}
    for language, code in BLOCK.findall(page.read_text()):
        if file := re.match(r"# file: (\S+)", code):
            Path(file[1]).write_text(code)
            importlib.invalidate_caches()
        elif language == "python":
            if "import purerl" in code:  # Any other block goes on from the one before.
                names = {"__name__": "example"}
            exec(compile(code, page.name, "exec"), names)
        else:
            for line in code.splitlines():
                program, *words = shlex.split(line)
                assert program == "purerl"
                main(shortened(words))
    statuses = {json.loads(path.read_text())["status"] for path in tmp_path.rglob("summary.json")}
    saved_early = {"interrupted"} if "trainer.save" in page.read_text() else set()
    assert statuses == {"finished"} | saved_early


def test_links_between_pages_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
