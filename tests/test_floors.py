"""`make test-lowest` installs just the floors that pyproject.toml declares."""

import tomllib

from packaging.requirements import Requirement
from packaging.version import Version

from tests.runs import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]


def requirements_of(extra):
    """Yield an extra's requirements, and those of the extras that it names."""
    for requirement in map(Requirement, EXTRAS[extra]):
        if requirement.name == PROJECT["name"]:
            for named in requirement.extras:
                yield from requirements_of(named)
        else:
            yield requirement


def versions_by_name(requirements, operator):
    return {
        requirement.name: Version(specifier.version)
        for requirement in requirements
        for specifier in requirement.specifier
        if specifier.operator == operator
    }


def pins_in(name):
    lines = (ROOT / name).read_text().splitlines()
    return versions_by_name((Requirement(x) for x in lines if not x.startswith("#")), "==")


def test_the_lowest_constraints_are_the_floors():
    installed = [*map(Requirement, PROJECT["dependencies"]), *requirements_of("test")]
    assert pins_in("constraints-lowest.txt") == versions_by_name(installed, ">=")


def test_the_floors_that_they_leave_out_are_the_versions_that_the_other_tests_use():
    floors = versions_by_name(requirements_of("dev"), ">=")
    left_out = floors.keys() - pins_in("constraints-lowest.txt").keys()
    usual = pins_in("constraints.txt")
    assert {name: usual[name] for name in left_out} == {name: floors[name] for name in left_out}
