"""Sample a model of posteriordb_models.py with NumPyro's NUTS or with nutpie, to a least ESS of 1,000.

    python numpyro_nuts.py numpyro|nutpie MODEL DATA.json

Four chains have the peer's default warm-up, and grow from 500 draws until the ESS is reached.
"""

import inspect
import json
import os
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax.flatten_util import ravel_pytree
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS
from numpyro.infer.util import initialize_model

sys.path.insert(0, str(Path(__file__).parents[1] / "models"))
import posteriordb_models

TARGET_ESS, CHAIN_COUNT, MAX_DRAWS = 1000, 4, 16_000


def compute_min_ess(draws):
    """Return the least ESS of `draws`, shape (chains, draws, d), and of their 5% and 95% indicators."""
    indicators = [1.0 * (draws < level) for level in np.quantile(draws, [0.05, 0.95], axis=(0, 1))]
    return float(min(np.nanmin(effective_sample_size(series)) for series in (draws, *indicators)))


def iterate_numpyro_draws(model, data):
    """Yield all the draws so far, shape (chains, draws, d), after each further 500."""
    sampler = MCMC(NUTS(model), num_warmup=1000, num_samples=500, num_chains=CHAIN_COUNT, progress_bar=False)
    key, blocks = jax.random.key(0), []
    while True:
        sampler.run(key, **data)
        sites = sampler.get_samples(group_by_chain=True).values()
        blocks.append(np.concatenate([np.reshape(x, (CHAIN_COUNT, 500, -1)) for x in sites], axis=-1))
        yield np.concatenate(blocks, axis=1)
        sampler.post_warmup_state, key = sampler.last_state, sampler.last_state.rng_key


def iterate_nutpie_draws(model, data):
    """Yield the draws of ever longer runs, in unconstrained coordinates; nutpie cannot extend a run."""
    import nutpie
    from nutpie.compiled_pyfunc import from_pyfunc

    information = initialize_model(jax.random.key(0), model, model_kwargs=data)
    start, unflatten = ravel_pytree(information.param_info.z)
    evaluate = jax.jit(jax.value_and_grad(lambda z: -information.potential_fn(unflatten(z))))

    def compute_log_density(z):
        value, gradient = evaluate(z)
        return float(value), np.asarray(gradient)

    compiled_model = from_pyfunc(
        len(start),
        lambda: compute_log_density,
        lambda *_: lambda z: {"z": z.copy()},
        [np.dtype(float)],
        [start.shape],
        ["z"],
    )
    draw_count = 500
    while True:
        trace = nutpie.sample(
            compiled_model, draws=draw_count, chains=CHAIN_COUNT, cores=1, seed=0, progress_bar=False
        )
        yield trace.posterior["z"].values
        draw_count *= 2


def main():
    peer, name, path = sys.argv[1:]
    numpyro.set_host_device_count(CHAIN_COUNT)  # parallel chains compile once; sequential ones, each time
    numpyro.enable_x64()
    jax.config.update("jax_compilation_cache_dir", os.environ["ASTROINFER_CACHE"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    model, data = getattr(posteriordb_models, name), json.loads(Path(path).read_text())
    data = {key: data[key] for key in inspect.signature(model).parameters}
    data = {
        key: jnp.asarray(value, float) if isinstance(value, list) else value for key, value in data.items()
    }
    for draws in {"numpyro": iterate_numpyro_draws, "nutpie": iterate_nutpie_draws}[peer](model, data):
        if (ess := compute_min_ess(draws)) >= TARGET_ESS or draws.shape[1] >= MAX_DRAWS:
            print(json.dumps({"ess": ess, "draws": draws.shape[1]}))
            return


if __name__ == "__main__":
    main()
