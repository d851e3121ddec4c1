"""What can be checked of docker/ and deploy/ without a container engine or a cluster."""

import base64
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from tests.service.conftest import need, tool
from tests.service.running import Running, s3_environment, until
from tests.service.team import digest
from tests.support.objects import S3
from tests.support.s3_servers import BUCKET

ROOT = Path(__file__).parents[2]


def test_manifests(tmp_path, server):
    folder = shutil.copytree(ROOT / "deploy", tmp_path / "deploy")
    secrets = (
        (folder / "secrets.env.example").read_text().replace("LINK_KEY=", f"LINK_KEY={'7' * 64}")
    )
    (folder / "secrets.env").write_text(secrets)
    rendered = subprocess.check_output([tool("kustomize"), "build", folder])
    found = {
        "File" if "service.toml" in item.get("data", ()) else item["kind"]: item
        for item in yaml.safe_load_all(rendered)
    }
    for item in found.values():
        kubernetes_validate.validate(item, "1.31", strict=True)
    template = found["Deployment"]["spec"]["template"]
    (container,) = template["spec"]["containers"]
    assert found["Service"]["spec"]["selector"] == template["metadata"]["labels"]
    assert (
        found["PodDisruptionBudget"]["spec"]["selector"] == found["Deployment"]["spec"]["selector"]
    )
    target = found["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]
    assert target["name"] == found["Deployment"]["metadata"]["name"]
    assert container["envFrom"] == [
        {"configMapRef": {"name": found["ConfigMap"]["metadata"]["name"]}},
        {"secretRef": {"name": found["Secret"]["metadata"]["name"]}},
    ]
    settings = found["ConfigMap"]["data"]
    stopping = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    grace = template["spec"]["terminationGracePeriodSeconds"]
    assert stopping + int(settings["SHARDWISE_DRAIN"]) < grace
    assert template["spec"]["serviceAccountName"] == found["ServiceAccount"]["metadata"]["name"]
    volumes = {volume["name"]: volume for volume in template["spec"]["volumes"]}
    mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}
    room = mounted[settings["SHARDWISE_CACHE_DIR"]]["emptyDir"]["sizeLimit"]
    assert int(settings["SHARDWISE_CACHE_DIR_BYTES"].removesuffix("GiB")) < int(room[:-2])
    settings["SHARDWISE_CACHE_DIR"] = str(tmp_path / "cache")

    server.put("volume.zarr/zarr.json", b"{}")
    place, name = os.path.split(settings["SHARDWISE_CONFIG"])
    assert mounted[place]["configMap"]["name"] == found["File"]["metadata"]["name"]
    config = found["File"]["data"][name].replace('""', f'"{digest("sesame")}"')
    (tmp_path / name).write_text(config.replace("your-bucket", S3))
    secret = {name: base64.b64decode(it).decode() for name, it in found["Secret"]["data"].items()}
    env = s3_environment(server.address) | settings | secret
    env |= {"SHARDWISE_CONFIG": str(tmp_path / name), "AWS_ENDPOINT": server.address}
    with Running(env=env) as service:
        assert service.get("/raw/volume/zarr.json").status == 401
        assert "end at a restart" not in service.errors()
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            path = container[probe]["httpGet"]["path"]
            until(lambda path=path: service.get(path).status == 200)
        assert service.get("/raw/volume/zarr.json", Authorization="Bearer sesame").body == b"{}"


@pytest.mark.slow
def test_the_image_and_the_compose_file(tmp_path, s3_server):
    """Their own commands, in a new environment that holds what the Dockerfile copies."""
    need(os.environ.get("CI") == "true", "CI=true, as it installs packages")
    text = (ROOT / "docker/Dockerfile").read_text().replace("\\\n", "")
    text = text.replace("/opt/shardwise", str(tmp_path / "installed"))
    steps = dict(reversed(re.findall(r"^([A-Z]+) (.*)", text, re.MULTILINE)))
    (source := tmp_path / "source").mkdir()
    for line in re.findall(r"^COPY ([^-].*)", text, re.MULTILINE):
        *names, target = line.split()
        subprocess.run(["cp", "-r", *names, source / target], cwd=ROOT, check=True)
    path = f"{Path(sys.executable).parent}:{os.defpath}"
    subprocess.run(
        steps["RUN"], shell=True, cwd=source, env=os.environ | {"PATH": path}, check=True
    )
    shutil.rmtree(source)

    services = yaml.safe_load((ROOT / "docker/compose.yaml").read_text())["services"]
    ours = s3_server.options
    swaps = {
        "AWS_ENDPOINT": ours["endpoint"],
        "AWS_ACCESS_KEY_ID": ours["access_key_id"],
        "AWS_SECRET_ACCESS_KEY": ours["secret_access_key"],
    }
    env = dict(pair.split("=") for pair in shlex.split(steps["ENV"].replace("$PATH", os.defpath)))
    env |= {
        name: swaps.get(name, given) for name, given in services["sample"]["environment"].items()
    }
    assert swaps.keys() <= env.keys()
    env |= {"SHARDWISE_HOST": "127.0.0.1", "SHARDWISE_PORT": "0"}

    (volume,) = services["shardwise"]["volumes"]
    outside, inside, _ = volume.split(":")
    config = (ROOT / "docker" / outside).read_text().replace("s3://sample/", f"s3://{BUCKET}/")
    (tmp_path / outside).write_text(config)

    def here(command):
        command = [word.replace(inside, str(tmp_path / outside)) for word in command]
        command = [word.replace("s3://sample/", f"s3://{BUCKET}/") for word in command]
        return [word.replace("/sample.py", str(ROOT / "docker/sample.py")) for word in command]

    subprocess.run(here(services["sample"]["entrypoint"]), env=os.environ | env, check=True)
    command = [*json.loads(steps["ENTRYPOINT"]), *here(services["shardwise"]["command"])]
    check = json.loads(steps["HEALTHCHECK"].partition(" CMD ")[2])
    with Running(env=env, command=command) as service:
        assert service.get("/slice/shells?select=32,256,256&format=json").json() == 4000
        assert b"<title>shardwise" in service.get("/").body
        env = os.environ | env | {"SHARDWISE_PORT": str(service.port)}
        subprocess.run(check, env=env, check=True)
    assert subprocess.run(check, env=env, capture_output=True).returncode == 1
