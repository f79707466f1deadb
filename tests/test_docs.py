"""The README's commands run, and the manual agrees with the code."""

import re
import runpy
import shlex
import subprocess

import pytest

import asyncrl
from asyncrl.algorithms import BUILT_IN
from asyncrl.algorithms.settings import SequenceSettings
from asyncrl.cluster.guest import GuestSettings
from asyncrl.config.reference import list_settings
from asyncrl.config.registry import find_algorithm
from asyncrl.config.schema import Settings
from asyncrl.deploy.deployment import DeploymentSettings
from asyncrl.deploy.server import ServerSettings
from asyncrl.rollouts.spec import PoolSettings
from asyncrl.stats.metrics import Metrics
from tests.runs import ROOT, call

PAGES = {path: path.read_text("utf-8") for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}
README = PAGES[ROOT / "README.md"]
WRITTEN = "".join(text for path, text in PAGES.items() if path.name != "reference.md")
"""The pages that are not generated from the code."""


def blocks(language, page=README):
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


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


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_the_tutorials_files_and_commands_run_and_the_room_reaches_its_target(tmp_path):
    """Only the sweep is made smaller. Each file's first line is a comment with its name."""
    page = PAGES[ROOT / "docs/tutorial.md"]
    for text in blocks("python", page) + blocks("yaml", page):
        (tmp_path / text.split()[1]).write_text(text)
    small = "--set", "sweep={trials: 2, seeds: 1, leaders: 1, final_seeds: 1}", "--set", "seed=0"
    install, *commands = map(shlex.split, "".join(blocks("sh", page)).splitlines())
    assert install[0] == "pip"
    for program, *arguments in commands:
        if program == "python":
            out, _ = call(program=tmp_path / arguments[0], cwd=tmp_path)
        else:
            call(*arguments, *(small if arguments[0] == "sweep" else ()), cwd=tmp_path)
    target, reached = map(float, re.findall(r"\d+\.\d", out))
    assert abs(reached - target) < 1.5  # Untrained, it is about 9 degrees too warm.
    for picture in re.findall(r"\(tutorial-(\w+\.png)\)", page):
        assert (tmp_path / picture).read_bytes().startswith(b"\x89PNG")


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
    assert [name for name in asyncrl.__all__ if not re.search(rf"[`. ]{name}[`(]", WRITTEN)] == []


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_metric_is_in_the_docs(name):
    metrics = *Metrics(1).names, *find_algorithm(name, stored=False).value.metrics
    assert [metric for metric in metrics if f"`{metric}`" not in WRITTEN] == []


def test_every_setting_that_the_reference_lacks_is_in_the_docs():
    schemas = PoolSettings, GuestSettings, ServerSettings, DeploymentSettings
    own = {name for schema in schemas for name in schema.model_fields} - {*Settings.model_fields}
    assert [name for name in own if not re.search(rf"[`(, ]{name}[`=]", WRITTEN)] == []


def test_every_setting_that_the_docs_name_exists():
    """The page on moving from other libraries names their settings too, so it is left out."""
    known = {f"learn.{name}" for name in SequenceSettings.model_fields}
    known.add("learn.penalty")  # The example of a subclass adds it.
    for algo in BUILT_IN:
        known |= {entry.name for entry in list_settings(find_algorithm(algo, stored=False))}
    sections = "|".join({name.partition(".")[0] for name in known if "." in name})
    text = WRITTEN.replace(PAGES[ROOT / "docs/migrating.md"], "")
    named = set(re.findall(rf"(?:`|--set '?)((?:{sections})\.[a-z_.]+)[`=]", text))
    named = {name for name in named if not name.endswith((".jsonl", ".msgpack", ".safetensors"))}
    unknown = {name for name in named if not any(f"{k}.".startswith(f"{name}.") for k in known)}
    assert len(named) > 50 and unknown == set()


def test_every_source_file_that_the_manual_names_exists():
    named = {name for text in PAGES.values() for name in re.findall(r"`(\w+/\w+\.py)`", text)}
    assert "replay/source.py" in named
    folders = ROOT, ROOT / "asyncrl"
    assert [name for name in named if not any((f / name).exists() for f in folders)] == []
