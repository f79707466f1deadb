"""The README's commands run, and the manual agrees with the code."""

import re
import runpy
import shlex
import subprocess

import pytest

import asyncrl
from asyncrl.algorithms import BUILT_IN
from asyncrl.algorithms.settings import SequenceSettings
from asyncrl.run.layers import flatten
from asyncrl.run.parts import find_algorithm
from asyncrl.sampling.plan import PoolSettings
from asyncrl.stats.ledger import Ledger
from tests.runs import ROOT, call

PAGES = {path: path.read_text("utf-8") for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}
MANUAL, README = "".join(PAGES.values()), PAGES[ROOT / "README.md"]


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", README, re.DOTALL)


@pytest.mark.slow
def test_the_readmes_commands_and_programs_run(tmp_path):
    """`.ci/run` itself does the installing, and runs `make test`."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    recipe = subprocess.check_output(["make", "-n", "quickstart"], cwd=ROOT, text=True)
    commands = re.findall(r"(?m)^(?:\S+/)?asyncrl (.*)", recipe + "".join(blocks("sh")))
    assert len(commands) > 4
    for command in commands:
        call(*shlex.split(command, comments=True), cwd=tmp_path)
    (tmp_path / "readme.py").write_text("\n".join(blocks("python")))
    assert float(call(program=tmp_path / "readme.py", cwd=tmp_path)[0].split()[0]) > 200
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_the_reference_is_what_the_settings_make_and_each_has_a_meaning():
    page = runpy.run_path(ROOT / "docs/make_reference.py")["render"]()
    assert page == PAGES[ROOT / "docs/reference.md"] and "|  |" not in page


def test_every_link_leads_somewhere():
    def anchors(text):
        headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?s)```.*?```", "", text))
        return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]

    broken = []
    for page, text in PAGES.items():
        for name, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
            target = (page.parent / name).resolve() if name else page
            if not target.exists() or (anchor and anchors(PAGES[target]).count(anchor) != 1):
                broken.append((page.name, name, anchor))
    assert broken == []


def test_every_exported_name_is_documented():
    assert [name for name in asyncrl.__all__ if not re.search(rf"[`. ]{name}[`(]", MANUAL)] == []


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_setting_and_metric_is_in_the_docs(name):
    algorithm = find_algorithm(name, stored=False).value
    learn = SequenceSettings().model_dump() | algorithm.Settings().model_dump()
    names = *dict(flatten(PoolSettings(learn=learn).model_dump())), *Ledger(1).names
    assert [name for name in (*names, *algorithm.metrics) if f"`{name}`" not in MANUAL] == []
