"""The Kubernetes example, as far as it can be checked with no cluster."""

import copy
import json
from pathlib import PurePosixPath

import kubernetes_validate
import pytest
from ruamel.yaml import YAML

from asyncrl.cli import commands
from asyncrl.cli.app import app
from asyncrl.cluster.guest import read_settings
from asyncrl.config.layers import check, merge
from asyncrl.config.schema import Settings
from asyncrl.errors import UsageError
from asyncrl.wire.addresses import Address
from asyncrl.wire.credentials import TOKEN_VARIABLE, server_token
from tests.runs import ROOT

FOLDER = ROOT / "examples/kubernetes"
OLDEST, NEWEST = "1.31", "1.37"
MANIFESTS = [
    manifest
    for path in sorted(FOLDER.glob("*.yaml"))
    for manifest in YAML(typ="safe").load_all(path.read_text())
]
WORKERS, JOB, CLAIM, SECRET, SERVICE = sorted(MANIFESTS, key=lambda manifest: manifest["kind"])
HEAD_POD, WORKER_POD = JOB["spec"]["template"], WORKERS["spec"]["template"]
[HEAD], [WORKER] = HEAD_POD["spec"]["containers"], WORKER_POD["spec"]["containers"]


def parse(container, command, monkeypatch):
    """Return what the command line hands to `command`, given a container's arguments."""
    calls = []
    monkeypatch.setattr(commands, command, lambda *given: calls.append(given) or 0)
    app(container["args"], standalone_mode=False)
    [given] = calls
    return given


@pytest.fixture
def head_settings(monkeypatch):
    [layers] = parse(HEAD, "run_train", monkeypatch)
    return check(Settings, merge(layers), layers)


@pytest.mark.parametrize("version", [OLDEST, NEWEST])
@pytest.mark.parametrize("manifest", MANIFESTS, ids=lambda manifest: manifest["kind"])
def test_a_manifest_fits_the_api_schema(manifest, version):
    assert kubernetes_validate.validate(manifest, version, strict=True) == version


def test_the_schemas_catch_a_misspelt_field_deep_in_a_pod():
    job = copy.deepcopy(JOB)
    job["spec"]["template"]["spec"]["containers"][0]["readinessProbe"]["periodSecond"] = 2
    with pytest.raises(kubernetes_validate.ValidationError, match="'periodSecond' was unexpected"):
        kubernetes_validate.validate(job, NEWEST, strict=True)


def test_each_selector_picks_its_own_pods_alone():
    def picked(selector):
        pods = HEAD_POD, WORKER_POD
        return [pod for pod in pods if selector.items() <= pod["metadata"]["labels"].items()]

    assert picked(SERVICE["spec"]["selector"]) == [HEAD_POD]
    assert picked(WORKERS["spec"]["selector"]["matchLabels"]) == [WORKER_POD]


def test_workers_call_the_service_which_leads_to_where_the_head_listens(head_settings, monkeypatch):
    address, layers = parse(WORKER, "run_join", monkeypatch)
    [route] = SERVICE["spec"]["ports"]
    ports = {port["name"]: port["containerPort"] for port in HEAD["ports"]}
    assert Address.parse(address) == (SERVICE["metadata"]["name"], route["port"])
    assert Address.parse(head_settings.listen) == ("0.0.0.0", ports[route["targetPort"]])
    assert HEAD["readinessProbe"]["tcpSocket"]["port"] == route["targetPort"]
    assert head_settings.cluster.advertise == SERVICE["metadata"]["name"]
    assert read_settings(layers)[0].tls == head_settings.cluster.tls


def test_the_run_is_in_a_subfolder_of_the_claimed_volume(head_settings):
    [mount], [volume] = HEAD["volumeMounts"], HEAD_POD["spec"]["volumes"]
    assert PurePosixPath(mount["mountPath"]) in PurePosixPath(head_settings.dir).parents
    assert mount["name"] == volume["name"]
    assert volume["persistentVolumeClaim"]["claimName"] == CLAIM["metadata"]["name"]


def test_both_containers_take_the_token_from_the_secret():
    [key] = SECRET["stringData"]
    source = {"secretKeyRef": {"name": SECRET["metadata"]["name"], "key": key}}
    for container in HEAD, WORKER:
        assert {"name": TOKEN_VARIABLE, "valueFrom": source} in container["env"]


def test_a_head_refuses_the_placeholder_token(tmp_path, monkeypatch):
    monkeypatch.setenv(TOKEN_VARIABLE, SECRET["stringData"]["token"])
    with pytest.raises(UsageError, match="could be guessed"):
        server_token(tmp_path / "token")


def test_the_image_runs_asyncrl_as_a_user_who_can_write_to_the_volume():
    lines = (FOLDER / "Dockerfile").read_text().splitlines()
    instructions = dict(line.split(" ", 1) for line in lines if line[:1].isupper())
    user, group = map(int, instructions["USER"].split(":"))
    assert user != 0
    assert group == HEAD_POD["spec"]["securityContext"]["fsGroup"]
    assert json.loads(instructions["ENTRYPOINT"])[-1] == "asyncrl"
    assert HEAD["image"] == WORKER["image"]
