"""RadVel's fit of HD 164922 or K2-24 under the priors of our cases, with its default MCMC.

Usage: radvel_fit.py hd164922|k2-24 DATA_FILE ENSEMBLES. Prints one line of JSON. RadVel is given the
answer as its starting point, since it has no search of its own.
"""

import json
import sys

import emcee
import numpy as np
import pandas as pd
import radvel
from radvel import prior


def build_parameters(planets, **extra_values):
    params = radvel.Parameters(len(planets), basis="per tc secosw sesinw logk")
    for i, (period, t_conj, ecc, omega, k) in enumerate(planets, 1):
        sqrt_ecc = np.sqrt(ecc)
        values = (period, t_conj, sqrt_ecc * np.cos(omega), sqrt_ecc * np.sin(omega), np.log(k))
        for name, value in zip(("per", "tc", "secosw", "sesinw", "logk"), values, strict=True):
            params[f"{name}{i}"] = radvel.Parameter(value=value)
    for name in ("dvdt", "curv"):
        params[name] = radvel.Parameter(value=0.0, vary=False)
    for name, value in extra_values.items():
        params[name] = radvel.Parameter(value=value)
    return params


def build_hd164922_posterior(path):
    data = pd.read_csv(path, sep=" ")
    groups = dict(list(data.groupby("tel")))
    noise = {f"{name}_{tel}": value for tel in groups for name, value in (("gamma", 0.1), ("jit", 2.5))}
    params = build_parameters(
        [(75.73, 2456279.0, 0.2, 2.0, 2.2), (1198.6, 2456771.0, 0.1, 2.5, 7.2)], **noise
    )
    model = radvel.RVModel(params, time_base=data.time.mean())
    likelihoods = [
        radvel.likelihood.RVLikelihood(model, rows.time, rows.mnvel, rows.errvel, suffix=f"_{tel}")
        for tel, rows in groups.items()
    ]
    posterior = radvel.posterior.Posterior(radvel.likelihood.CompositeLikelihood(likelihoods))
    posterior.priors += [
        prior.EccentricityPrior(2, upperlims=0.99),
        prior.Jeffreys("per1", 1, 500),
        prior.Jeffreys("per2", 500, 5000),
        prior.Gaussian("tc1", 2456277.6, 25),
        prior.Gaussian("tc2", 2456779, 300),
        *(prior.HardBounds(f"logk{i}", np.log(0.001), np.log(30)) for i in (1, 2)),
        *(prior.HardBounds(f"jit_{tel}", 0, 10) for tel in groups),
        *(prior.HardBounds(f"gamma_{tel}", -10, 10) for tel in groups),
    ]
    return posterior


def build_k2_24_posterior(path):
    data = pd.read_csv(path)
    planets = [(20.885258, 2072.79438, 0.01, np.pi / 2, 5.0), (42.363011, 2082.62516, 0.01, np.pi / 2, 5.0)]
    params = build_parameters(planets, gamma=0.1, jit=3.0, dvdt=0.0, curv=0.0)
    for name in ("per", "tc", "secosw", "sesinw"):
        params[f"{name}1"].vary = params[f"{name}2"].vary = False
    model = radvel.RVModel(params, time_base=(data.t.min() + data.t.max()) / 2)
    posterior = radvel.posterior.Posterior(
        radvel.likelihood.RVLikelihood(model, data.t, data.vel, data.errvel)
    )
    posterior.priors += [
        *(prior.HardBounds(f"logk{i}", np.log(0.01), np.log(1000)) for i in (1, 2)),
        prior.HardBounds("jit", 0, 15),
        prior.Gaussian("dvdt", 0, 1),
        prior.Gaussian("curv", 0, 0.1),
    ]
    return posterior


def main(case, path, ensemble_count):
    np.random.seed(1)  # noqa: NPY002  RadVel draws from the global generator
    posterior = {"hd164922": build_hd164922_posterior, "k2-24": build_k2_24_posterior}[case](path)
    posterior = radvel.fitting.maxlike_fitting(posterior, verbose=False)
    radvel.mcmc(posterior, ensembles=int(ensemble_count), serial=True, headless=True)
    chain = np.concatenate([sampler.get_chain() for sampler in radvel.statevars.samplers], axis=1)
    free_draws = dict(zip(posterior.name_vary_params(), np.moveaxis(chain, -1, 0), strict=True))
    draws = {}
    for i in (0, 1):
        draws[f"k[{i}]"] = np.exp(free_draws[f"logk{i + 1}"])
        if f"per{i + 1}" in free_draws:
            draws[f"period[{i}]"] = free_draws[f"per{i + 1}"]
            draws[f"ecc[{i}]"] = free_draws[f"secosw{i + 1}"] ** 2 + free_draws[f"sesinw{i + 1}"] ** 2
    result = {}
    for name, values in draws.items():
        q16, median, q84 = np.percentile(values, [15.865, 50, 84.135])
        ess = values.size / emcee.autocorr.integrated_time(values, tol=0)[0]
        result[name] = {"q16": q16, "median": median, "q84": q84, "ess_bulk": ess}
    print("\n" + json.dumps({"parameters": result}))


if __name__ == "__main__":
    main(*sys.argv[1:])
