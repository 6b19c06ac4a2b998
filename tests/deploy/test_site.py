"""deploy/slurm/site.sbatch and deploy/kubernetes/site.yaml, with the real torchrun on Gloo."""

import re
import socket

import kubernetes_validate
import psutil
import pytest
import yaml

from gradnet.settings.security import Invitation
from gradnet.settings.values import Address
from tests.deploy.host import ROOT, TOKEN, documented, image, instructions
from tests.deploy.slurm import sbatch

SCRIPT = ROOT / "deploy/slurm/site.sbatch"
JOB = yaml.safe_load((ROOT / "deploy/kubernetes/site.yaml").read_text())
POD = JOB["spec"]["template"]["spec"]
(CONTAINER,) = POD["containers"]
LOOPBACK = {"PET_LOCAL_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}

# Rank 0 is a plain peer. Each start ends when the test has killed a rank or made the file `end`.
RANKS = """
import os, pathlib, time, torch, torch.distributed as dist, gradnet

dist.init_process_group("gloo")
peer = gradnet.connect() if dist.get_rank() == 0 else None
dist.all_reduce(count := torch.ones(1))
own_store = os.environ["TORCHELASTIC_USE_AGENT_STORE"] == "False"
line = f"rank {dist.get_rank()} of {count.item():g}, pid {os.getpid()}, own store {own_store}\\n"
os.write(1, line.encode())
while not pathlib.Path(__file__).with_name("end").exists():
    time.sleep(0.01)
if peer:
    peer.close()
os._exit(0)
"""


@pytest.fixture
def hub(daemon, tmp_path, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setenv("GRADNET_TLS_SELF_SIGNED", "true")
    return daemon(token=TOKEN, state_dir=tmp_path / "state")


def invitation_to(hub):
    address = Address("127.0.0.1", int(hub.url.rpartition(":")[2]))
    return Invitation(address, TOKEN, hub.expect(r"sha256:\w+")[0]).text()


def on_nodes(nodes):
    """The variables of a job with two ranks in all."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        port = held.getsockname()[1]
    counts = {"SLURM_JOB_NUM_NODES": nodes, "SLURM_NTASKS": nodes, "RANKS_PER_NODE": 2 // nodes}
    return LOOPBACK | {k: str(v) for k, v in (counts | {"RENDEZVOUS_PORT": port}).items()}


def start_pod(host, secret, app):
    """The container's command, with two ranks in place of one for each GPU."""
    (tini, *_), variables = image()
    for entry in CONTAINER["env"]:
        if not (source := entry.get("valueFrom", {}).get("secretKeyRef")):
            variables[entry["name"]] = entry["value"]
        elif source["key"] in secret or not source.get("optional"):
            variables[entry["name"]] = secret[source["key"]]
    first, *words = (word.replace("=gpu", "=2") for word in CONTAINER["command"])
    assert first == "tini"
    paths = {"/app": app, "/tmp": host.folder()}
    return host.start([tini, *words, *CONTAINER["args"]], variables | LOOPBACK, paths)


def assert_it_comes_back(site, hub, folder, name, victim):
    pid = int(site.expect(rf"rank {victim} of 2, pid (\d+)")[1])
    site.expect(f"rank {1 - victim} of 2")
    processes = {process.pid: process for process in site.descendants()}
    for process in [psutil.Process(site.pid), *processes.values()]:
        assert TOKEN not in " ".join(process.cmdline())
    processes[pid].kill()
    site.expect(r"(?s)(rank \d of 2.*){4}")
    (folder / "end").touch()
    assert site.wait() == 0, site.output
    assert [event["peer"] for event in hub.get("/events") if event["kind"] == "joined"] == 2 * [
        name
    ]
    # With torchrun's store a restart fails only by chance, so its success alone proves little.
    assert site.stdout.count("own store True") == 4
    assert TOKEN not in site.output


@pytest.mark.slow
@pytest.mark.parametrize(("nodes", "victim"), [(1, 1), (2, 0), (2, 1)])
def test_a_slurm_site_comes_back_under_its_name_after_a_rank_dies(host, hub, nodes, victim):
    folder = host.folder()
    (folder / "ranks.py").write_text(RANKS)
    variables = on_nodes(nodes) | {"GRADNET_COORDINATOR": invitation_to(hub)}
    site = sbatch(host, SCRIPT, folder / "ranks.py", **variables)
    assert_it_comes_back(site, hub, folder, "north-17", victim)


@pytest.mark.slow
def test_a_kubernetes_site_comes_back_under_its_name_after_a_rank_dies(host, hub):
    folder = host.folder()
    (folder / "site_training.py").write_text(RANKS)
    secret = {"GRADNET_COORDINATOR": hub.url, "GRADNET_TOKEN": TOKEN, "GRADNET_NAME": "lab"}
    assert_it_comes_back(start_pod(host, secret, folder), hub, folder, "lab", victim=0)


def test_the_slurm_job_fails_at_once_without_a_coordinator_or_a_script(host):
    job = sbatch(host, SCRIPT, "train.py")
    assert (job.wait(), "export GRADNET_COORDINATOR" in job.stderr) == (2, True)
    job = sbatch(host, SCRIPT, GRADNET_COORDINATOR=host.url)
    assert (job.wait(), "name the script" in job.stderr) == (2, True)


@pytest.mark.parametrize("version", ["1.31", kubernetes_validate.latest_version()])
def test_the_job_fits_the_schemas(version):
    kubernetes_validate.validate(JOB, version, strict=True)


def test_the_pod_is_the_images_user_and_has_shared_memory():
    context = POD["securityContext"]
    assert f"{context['runAsUser']}:{context['fsGroup']}" == instructions("USER")[-1]
    assert POD["enableServiceLinks"] is False
    volumes = {volume["name"]: volume for volume in POD["volumes"]}
    mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in CONTAINER["volumeMounts"]}
    assert mounted["/dev/shm"]["emptyDir"]["medium"] == "Memory"


def test_the_manual_makes_what_the_pod_refers_to():
    commands = documented("kubectl create secret")
    sources = (entry["valueFrom"] for entry in CONTAINER["env"] if "valueFrom" in entry)
    (secret,) = {source["secretKeyRef"]["name"] for source in sources}
    assert f"secret generic {secret} " in commands
    name, file = re.search(r"configmap (\S+) --from-file \S+/(\S+)", commands).groups()
    assert {"name": "app", "configMap": {"name": name}} in POD["volumes"]
    assert CONTAINER["args"][0] == f"/app/{file}"


@pytest.mark.slow
def test_the_example_trains_as_one_peer_of_two_nodes(host, hub):
    variables = on_nodes(2) | {"GRADNET_COORDINATOR": invitation_to(hub)}
    example = ROOT / "examples/pytorch/site_training.py"
    site = sbatch(host, SCRIPT, example, "--fsdp", "--steps", "70", **variables)
    assert site.wait() == 0, site.output
    assert float(re.search(r"step 70: loss (\S+)", site.stdout)[1]) < 0.5
    assert [(peer["ranks"], peer["state"]) for peer in hub.get("/peers")] == [(2, "left")]
