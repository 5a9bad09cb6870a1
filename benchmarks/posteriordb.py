"""Accuracy and speed on posteriordb's posteriors, as NumPyro models.

    python benchmarks/posteriordb.py PATH [NAME...] [--speed numpyro,nutpie] [--seed N]

PATH is a copy of github.com/stan-dev/posteriordb. Without --speed, each fit's means and widths are compared
with the reference's. With it, whole processes are timed to a least ESS of 1,000, cold and then warm; nutpie
must be installed. The name `kelly` times the case of that name against the same model in NumPyro.
"""

import argparse
import json
import re
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
from harness import ASTROINFER, BENCHMARK_DIRECTORY, measure_command

POSTERIORS = (
    "arK-arK",
    "arma-arma11",
    "dogs-dogs",
    "eight_schools-eight_schools_centered",
    "eight_schools-eight_schools_noncentered",
    "garch-garch11",
    "gp_pois_regr-gp_pois_regr",
    "gp_pois_regr-gp_regr",
    "hmm_example-hmm_example",
    "hudson_lynx_hare-lotka_volterra",
    "low_dim_gauss_mix-low_dim_gauss_mix",
    "M0_data-M0_model",
    "mesquite-logmesquite",
    "mesquite-mesquite",
)
CASE_DIRECTORY = BENCHMARK_DIRECTORY.parent / "astroinfer/builtin/cases"
FIT_PROGRAM = """
import json, sys
sys.path.insert(0, sys.argv[1])
import astroinfer, posteriordb_models
model = getattr(posteriordb_models, sys.argv[2])
run = astroinfer.fit(model, json.load(open(sys.argv[3])), seed=1, progress=False)
sys.exit(0 if run.converged else 3)
"""


def read_json(path):
    """Read `path`, or else its zipped copy; None if there is neither."""
    if path.exists():
        return json.loads(path.read_text())
    if (archive_path := path.with_name(f"{path.name}.zip")).exists():
        with zipfile.ZipFile(archive_path) as archive:
            return json.loads(archive.read(archive.namelist()[0]))
    return None


def read_reference(database, posterior):
    """Return the reference mean and standard deviation by parameter, with indices from 0."""
    directory = database / "reference_posteriors"
    if chains := read_json(directory / f"draws/draws/{posterior}.json"):
        draws = {name: np.concatenate([chain[name] for chain in chains]) for name in chains[0]}
        moments = {name: (x.mean(), x.std()) for name, x in draws.items()}
    else:
        means, squares = (
            next(np.array(values, float) for key, values in record.items() if key.startswith(kind))
            for kind in ("mean_value", "mean_squared_value")
            if (record := read_json(directory / f"summary_statistics/{kind}/{kind}/{posterior}.json"))
        )
        names = read_json(directory / f"summary_statistics/mean_value/mean_value/{posterior}.json")["names"]
        moments = dict(zip(names, zip(means, np.sqrt(squares - means**2), strict=True), strict=True))
    return {
        re.sub(r"\d+(?=[],])", lambda index: str(int(index[0]) - 1), name): x for name, x in moments.items()
    }


def measure_accuracy(database, posterior, data, seed):
    sys.path.insert(0, str(BENCHMARK_DIRECTORY / "models"))
    import posteriordb_models

    import astroinfer

    run = astroinfer.fit(
        getattr(posteriordb_models, posterior.partition("-")[2]), data, seed=seed, progress=False
    )
    draws, reference = run.draws, read_reference(database, posterior)
    shift = max(abs(draws[name].mean() - mean) / deviation for name, (mean, deviation) in reference.items())
    width = max(abs(draws[name].std() / deviation - 1) for name, (_, deviation) in reference.items())
    print(
        f"{posterior:42} {run.sampler:8} means {shift:.3f} sd, widths {width:5.1%}  {run.doubt}", flush=True
    )


def measure_speed(posterior, data, peers):
    """Print the CPU seconds of each program; return the fastest peer's over ours, cold and warm."""
    model, seconds = posterior.rpartition("-")[2], {}
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, "data.json")).write_text(json.dumps(data))
        commands = {
            "astroinfer": (sys.executable, "-c", FIT_PROGRAM, BENCHMARK_DIRECTORY / "models", model, path)
        }
        if model == "kelly":
            commands["astroinfer"] = (
                *ASTROINFER,
                "fit",
                CASE_DIRECTORY / "kelly.py",
                CASE_DIRECTORY / "kelly.csv",
                "--seed",
                1,
            )
        commands |= {
            peer: (sys.executable, BENCHMARK_DIRECTORY / "peers/numpyro_nuts.py", peer, model, path)
            for peer in peers
        }
        for name, command in commands.items():
            results = [measure_command(*command, cache=Path(directory, name)) for _ in range(2)]
            seconds[name] = [np.inf if result.status else result.cpu for result in results]
    print(
        f"{posterior:42}",
        *(f"{name} {cold:5.1f} {warm:5.1f}  " for name, (cold, warm) in seconds.items()),
        flush=True,
    )
    return np.min([seconds[peer] for peer in peers], axis=0) / seconds["astroinfer"]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("path", type=Path)
    parser.add_argument("names", nargs="*", help="parts of the posteriors' names; by default all")
    parser.add_argument("--speed", metavar="PEERS")
    parser.add_argument("--seed", type=int, default=1)
    arguments, ratios = parser.parse_args(), []
    database = arguments.path / "posterior_database"
    for posterior in (*POSTERIORS, *["kelly"] * bool(arguments.speed)):
        if arguments.names and not any(name in posterior for name in arguments.names):
            continue
        if posterior == "kelly":
            table = np.genfromtxt(CASE_DIRECTORY / "kelly.csv", delimiter=",", names=True)
            data = {name: table[name].tolist() for name in table.dtype.names}
        elif not (data := read_json(database / f"data/data/{posterior.partition('-')[0]}.json")):
            print(f"{posterior:42} has no data in {database}")
            continue
        if arguments.speed:
            ratios.append(measure_speed(posterior, data, arguments.speed.split(",")))
        else:
            measure_accuracy(database, posterior, data, arguments.seed)
    if ratios:
        print("The peer's CPU time over ours, cold and warm:", end=" ")
        print(
            f"geometric mean {np.exp(np.log(ratios).mean(axis=0)).round(2)}, least "
            f"{np.min(ratios, axis=0).round(2)}"
        )


if __name__ == "__main__":
    main()
