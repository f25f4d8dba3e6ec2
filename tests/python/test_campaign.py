"""`attnfuzz campaign`, on a real Ray cluster where Ray is installed."""

import json
import os
import signal
import stat
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

HERE = Path(__file__).parent
# While the file `stall` is there, workers are slow, and wait once the driver has a failing case of shard 1.
KERNEL = """
import os, sys, time
from pathlib import Path
sys.path.insert(0, {here!r})
import attnfuzz, host_kernels

@attnfuzz.subject(**host_kernels.SMALL, features=["causal", "gqa", "scale"])
def leaks(call):
    here = Path({folder!r})
    while (here / "stall").exists() and any(here.glob("out/shards/1/*.json")):
        (here / f"stalled-{{os.getppid()}}").touch()
        time.sleep(0.05)
    time.sleep(0.02 if (here / "stall").exists() else 0)
    host_kernels.packed(call, shift=1)
"""
RUN = ["kernel.py:leaks", "--cases", "240", "--seed", "7", "--hang-timeout", "1h"]


@pytest.fixture(scope="module")
def cluster():
    # Sockets need a short path.
    with tempfile.TemporaryDirectory() as home, pytest.MonkeyPatch.context() as patch:
        # Without this file Ray asks the clouds' metadata servers where it runs, even with usage stats off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        patch.setenv("HOME", home)
        patch.setenv("RAY_TMPDIR", home)
        patch.setenv("RAY_AUTH_MODE", "token")
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        # Else it takes 127.0.0.1 to mean the address by which the machine reaches the internet.
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        # By default Ray's workers have a low priority, and would wait behind the other tests.
        patch.setenv("RAY_worker_niceness", "0")
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        words = [sys.executable, HERE / "ray_cluster.py"]
        with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
            process.address = process.stdout.readline().strip()
            assert process.address.startswith("127.0.0.1:")
            yield process


@pytest.fixture
def kernel(tmp_path):
    Path("kernel.py").write_text(KERNEL.format(here=str(HERE), folder=str(tmp_path)))


def essence(value):
    """Without what differs between two runs of one command."""
    if isinstance(value, dict):
        return {key: essence(one) for key, one in value.items() if key not in ("seconds", "merged_shards")}
    if isinstance(value, list):
        return [essence(one) for one in value]
    return value.replace("one/", "out/") if isinstance(value, str) else value


def start_and_stall(cluster, *words):
    """Returns the campaign, and the ids of two shards' programs, once the first shard has a finding."""
    Path("stall").touch()
    words = ["campaign", "--ray", cluster.address, *RUN, "--out", "out", "--json", *words]
    campaign = subprocess.Popen(
        [sys.executable, "-m", "attnfuzz", *words], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )
    while len(stalled := list(Path().glob("stalled-*"))) < 2:
        assert campaign.poll() is None, campaign.communicate()
        time.sleep(0.05)
    return campaign, [int(path.name.split("-")[1]) for path in stalled]


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rsplit(")")[-1].split()[1])


def variable_of(pid, name):
    pairs = Path(f"/proc/{pid}/environ").read_text().split("\0")
    return next(pair.split("=", 1)[1] for pair in pairs if pair.startswith(name + "="))


def wait_for_end(pids):
    def runs(pid):
        try:
            return Path(f"/proc/{pid}/cmdline").read_bytes() != b""
        except OSError:
            return False

    for _ in range(1200):
        if not any(map(runs, pids)):
            return
        time.sleep(0.05)
    pytest.fail("a shard has outlived its campaign or its worker")


def assert_same_as_one_process(text, command):
    merged = json.loads(text)
    assert essence(merged) == essence(json.loads(command("check", *RUN, "--out", "one", "--json").stdout))
    return merged


@pytest.mark.needs("ray")
def test_a_killed_worker_and_a_lost_node_change_nothing(cluster, kernel, command, run_script):
    campaign, programs = start_and_stall(cluster, "--shards", "3")
    assert [variable_of(pid, "CUDA_VISIBLE_DEVICES") for pid in programs] == ["0", "0"]
    print(parent_of(parent_of(programs[1])), file=cluster.stdin, flush=True)
    os.kill(parent_of(programs[0]), signal.SIGKILL)
    wait_for_end(programs)
    Path("stall").unlink()
    out, err = campaign.communicate()
    # Later tests count the cluster's nodes.
    assert cluster.stdout.readline() == "replaced\n"
    assert campaign.returncode == 1, err
    assert err.count("goes on from its record") >= 2
    merged = assert_same_as_one_process(out, command)
    assert merged["merged_shards"] == 3
    (finding,) = merged["subjects"][0]["findings"]
    assert subprocess.run(finding["replay"], shell=True, capture_output=True).returncode == 1
    assert "AssertionError" in run_script(finding["script"], with_attnfuzz=True).stderr


@pytest.mark.needs("ray")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_campaign_resumes(cluster, kernel, command, number):
    campaign, programs = start_and_stall(cluster)
    campaign.send_signal(number)
    out, _ = campaign.communicate()
    wait_for_end(programs)
    if number != signal.SIGKILL:
        assert campaign.returncode == 2
        assert "shard 1/2 in out/shards/1/shard-1-of-2.record did not finish" in json.loads(out)["trouble"]
    Path("stall").unlink()
    again = ["campaign", "--ray", cluster.address, *RUN, "--out", "out", "--json"]
    assert "add --resume" in command(*again).stderr
    assert_same_as_one_process(command(*again, "--resume").stdout, command)


@pytest.mark.needs("ray")
def test_a_pass_is_not_carried_over_to_another_run(cluster, command):
    Path("attnfuzz.toml").write_text("cases = 4\ncorpus = false\n[[subject]]\nname = 'plain'\n")
    words = ["campaign", "--ray", cluster.address, "--gate", "--device", "cpu", "--upload", "--resume"]
    done = command(*words)
    assert done.returncode == 0, done.stderr
    assert "2 of 2 shards of a gate" in done.stdout
    for wrong, why in [("--seed=2", "differ in the seed (1 and 2)"), ("--nonsense", "--nonsense")]:
        done = command(*words, wrong)
        assert done.returncode == 2
        assert why in done.stderr


@pytest.mark.needs("ray")
def test_an_upload_leaves_out_what_is_no_file(cluster, command):
    Path("deep").mkdir()
    Path("deep/kernel.py").write_text(Path(HERE, "host_kernels.py").read_text())
    # As patterns, the first three would match the subject too.
    for name in ["kernel.py", "deep/*", "deep/[k]erne?.py", "!a\\b", "# c ", "d\n"]:
        os.mkfifo(name)
    os.mknod("socket", stat.S_IFSOCK | 0o600)
    Path("link").symlink_to("kernel.py")
    Path("dangling").symlink_to("gone")
    words = ["campaign", "--ray", cluster.address, "deep/kernel.py:right", "--cases", "4", "--upload"]
    done = command(*words, timeout=120)
    assert done.returncode == 0, done.stderr


def test_bad_usage_is_no_verdict(command):
    for words, why in [([], "--ray"), (["--ray", "auto", "--shard", "1/2"], "--shards says how many")]:
        done = command("campaign", "--json", *words)
        assert done.returncode == 2
        assert why in json.loads(done.stdout)["trouble"]
