"""docs/plugins.md, followed as written: the plugin is built, installed apart, and used by a new process."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

PAGE = (Path(__file__).parents[2] / "docs/plugins.md").read_text(encoding="utf-8")
# One process runs all the commands, so that the imports are paid for once.
DRIVER = """
import json, sys
from click.testing import CliRunner
from astroinfer.cli import cli
results = [CliRunner().invoke(cli, argv, catch_exceptions=False) for argv in json.loads(sys.argv[1])]
print(json.dumps([(result.exit_code, result.stdout) for result in results]))
"""


def extract_code_blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def test_the_transit_plugin_fits_compares_plans_and_conforms(command, tmp_path):
    source, table = extract_code_blocks("python")[0], extract_code_blocks("text")[0]
    assert len(source.splitlines()) < 80
    assert command("plugins", "new", "transit").status == 0
    directory, site = tmp_path / "astroinfer-transit", tmp_path / "site"
    (directory / "astroinfer_transit/plugin.py").write_text(source, encoding="utf-8")
    (directory / "astroinfer_transit/cases/example.csv").write_text(table, encoding="utf-8")
    offline_flags = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *offline_flags, "--target", site, directory], check=True
    )
    shutil.rmtree(directory)

    copy_command, *other_commands = (
        shlex.split(line)[1:] for block in extract_code_blocks("sh")[1:] for line in block.splitlines()
    )
    commands = json.dumps([copy_command, *([*arguments, "--json"] for arguments in other_commands)])
    environment = os.environ | {"PYTHONPATH": str(site)}
    process = subprocess.run([sys.executable, "-c", DRIVER, commands], env=environment, capture_output=True)
    assert process.returncode == 0, process.stderr.decode()
    statuses, outputs = zip(*json.loads(process.stdout), strict=True)
    assert not any(statuses), outputs
    _, decay, comparison, plan, check = map(json.loads, outputs[1:])

    # The model is all but linear, so least squares gives the answers independently.
    n, time, error = np.loadtxt(table.splitlines()[1:], delimiter=",").T

    def compute_basis(n):
        return np.array([1 + 0 * n, n, 1.0914197 * n**2 / (2 * 365.25 * 86400e3)])

    design, scaled = (compute_basis(n) / error).T, (time - 2456305.4558 - 1.0914197 * n) / error
    covariance = np.linalg.inv(design.T @ design + np.diag([0.1**-2, 0.001**-2, 100.0**-2]))
    mean, sd = (covariance @ design.T @ scaled)[2], covariance[2, 2] ** 0.5
    statistics = decay["parameters"]["period_dot"]
    assert abs(statistics["mean"] - mean) < 0.15 * sd and abs(statistics["sd"] / sd - 1) < 0.1
    # Savage-Dickey: the posterior's density at no decay, over the prior's.
    log_factor = -((mean / sd) ** 2) / 2 + np.log(100 / sd)
    assert comparison["best"] == "decay.nc"
    assert abs(comparison["runs"][0]["log_bayes_factor"]["value"] - log_factor) < 0.1
    last_basis = compute_basis(np.array(5000.0))
    remaining_variance = covariance[2, 2] - (covariance @ last_basis)[2] ** 2 / (
        last_basis @ covariance @ last_basis + np.median(error) ** 2
    )
    assert plan["plan"][0]["transit"] >= 4800
    assert abs(plan["plan"][0]["gain_bits"] - np.log2(sd / remaining_variance**0.5)) < 0.15
    assert {finding["status"] for finding in check["checks"]} == {"passed"}
