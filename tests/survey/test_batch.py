"""Many fits: locally, on a real Dask scheduler, and through faults."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from astropy.table import Table
from distributed import Client, LocalCluster
from scipy import stats

import astroinfer
from astroinfer.errors import InputError
from astroinfer.runtime import executor

NAMES = [f"coin {i}" for i in range(24)]
SETTINGS = {"by": "name", "seed": 1, "ess": 300, "priors": {"p": "Beta(1, 1)"}}


@pytest.fixture(scope="module")
def coins_path(tmp_path_factory):
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("coins") / "coins.csv"
    Table({"name": np.tile(NAMES, 30), "heads": 1 * (rng.uniform(size=720) < 0.3)}).write(path)
    return path


@pytest.fixture(scope="module")
def local_table(coins_path):
    return astroinfer.batch("coin", coins_path, workers=1, **SETTINGS).table


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def table_matches(path, expected):
    actual = Table.read(path)
    return len(actual) == len(expected) and all(
        list(actual[name]) == list(expected[name]) for name in ("item", "status", "seed", "p_median", "p_q84")
    )


def start_batch_process(coins_path, output, *extra_arguments):
    arguments = [
        "batch",
        "coin",
        coins_path,
        "--by",
        "name",
        "--seed",
        1,
        "--ess",
        300,
        "--prior",
        "p=Beta(1, 1)",
    ]
    command = [
        sys.executable,
        "-m",
        "astroinfer",
        *map(str, (*arguments, "-o", output, "--json", *extra_arguments)),
    ]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def wait_for_items(process, output, count):
    while len(list(Path(f"{output}.work").glob("*.npz"))) < count:
        assert process.poll() is None
        time.sleep(0.002)


def test_each_item_gets_its_own_posterior(coins_path, local_table):
    heads = Table.read(coins_path)["heads"].reshape(30, -1).sum(axis=0)
    assert list(local_table["item"]) == NAMES and set(local_table["status"]) == {"ok"}
    np.testing.assert_allclose(local_table["p_median"], stats.beta.median(1 + heads, 31 - heads), atol=0.025)


def test_result_is_independent_of_order_and_other_items(coins_path, local_table):
    table = Table.read(coins_path)
    rows = [np.flatnonzero(table["name"] == name) for name in ("coin 7", "coin 3")]
    actual = astroinfer.batch("coin", table[np.concatenate(rows)], workers=1, **SETTINGS).table
    assert list(actual["p_median"]) == list(local_table["p_median"][[7, 3]])


def test_failed_item_is_recorded_and_batch_continues(command):
    Path("a.csv").write_text("heads\n1\n0\n")
    Path("=b.csv").write_text("heads\n1\nmaybe\n")
    arguments = (
        "batch",
        "coin",
        "a.csv",
        "=b.csv",
        "-o",
        "all.csv",
        "--draws",
        "runs",
        "--workers",
        1,
        "--json",
    )
    assert command(*arguments).json["counts"] == {"ok": 1, "unconverged": 0, "failed": 1}
    table = Table.read("all.csv")
    assert list(table["item"]) == ["a.csv", "'=b.csv"] and "line 3" in table["reason"][1]
    run = astroinfer.load(Path("runs", table["run"][0]))
    assert run.summary().parameters["p"]["median"] == table["p_median"][0]

    assert command(*arguments).json["fitted"] == 0
    run.path.unlink()
    assert command(*arguments).json["fitted"] == 1
    for record_path in Path("all.csv.work").glob("*.npz"):
        record_path.write_bytes(record_path.read_bytes()[:200])
    assert command(*arguments).json["fitted"] == 2
    assert Table.read("all.csv")["p_median"][0] == table["p_median"][0]

    assert "settings differed" in command(*arguments, "--ess", 500).err
    Path("a.csv").write_text("heads\n1\n1\n")
    assert "data differed" in command(*arguments).err
    assert command(*arguments, "--force").json["fitted"] == 2


def test_unrelated_output_file_is_preserved(command):
    Path("a.csv").write_text("heads\n1\n0\n")
    assert "already exists" in command("batch", "coin", "a.csv", "-o", "a.csv").err
    assert Path("a.csv").read_text() == "heads\n1\n0\n"


@pytest.mark.slow
def test_killed_client_loses_and_duplicates_no_item(coins_path, local_table, client, tmp_path):
    extra_arguments = ("--scheduler", client.scheduler.address)
    process = start_batch_process(coins_path, output := tmp_path / "all.fits", *extra_arguments)
    wait_for_items(process, output, 4)
    process.kill()
    process.communicate()
    assert not output.exists()
    result = json.loads(start_batch_process(coins_path, output, *extra_arguments).communicate()[0])
    assert result["reused"] >= 4 and result["fitted"] == 24 - result["reused"] > 0
    assert table_matches(output, local_table)


@pytest.mark.slow
def test_killed_worker_loses_and_duplicates_no_item(coins_path, local_table, client, tmp_path):
    worker_pid = next(iter(client.run(os.getpid).values()))
    process = start_batch_process(
        coins_path, output := tmp_path / "all.parquet", "--scheduler", client.scheduler.address
    )
    wait_for_items(process, output, 3)
    os.kill(worker_pid, signal.SIGKILL)
    assert json.loads(process.communicate()[0])["fitted"] == 24
    assert table_matches(output, local_table)


@pytest.mark.slow
def test_refits_of_a_model_file_are_identical_on_a_cluster(client, tmp_path):
    (model := tmp_path / "mean.py").write_text(
        "import numpyro.distributions as dist\npriors = {'a': 'Normal(0, 3)'}\nobserved = 'y'\n"
        "def measurement(a):\n    return dist.Normal(a, 1)\n"
    )
    run = astroinfer.fit(model, {"y": [0.3, 1.2, -0.5, 2.0]}, seed=1, ess=100)
    local_result = astroinfer.compare(run, run, cv="2-fold", model=model, seed=1).to_dict()
    with astroinfer.cluster(client):
        assert astroinfer.compare(run, run, cv="2-fold", model=model, seed=1).to_dict() == local_result


def test_workers_with_other_versions_are_refused(coins_path, client, monkeypatch):
    monkeypatch.setattr(executor, "_get_package_versions", lambda: {"astroinfer-rv": "99"})
    with pytest.raises(InputError, match="this machine has 99"):
        astroinfer.batch("coin", coins_path, scheduler=client, **SETTINGS)


def test_an_item_that_kills_a_local_worker_is_the_only_one_lost():
    results = dict(executor.map_unordered(lambda n: os._exit(1) if n == 1 else n * n, range(3), workers=2))
    assert isinstance(results.pop(1), executor.LostResult) and results == {0: 0, 2: 4}
