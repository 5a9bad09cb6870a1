"""The library computes in float64, and leaves the host process's settings unchanged."""

import json
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np

import astroinfer
from astroinfer.runtime import threads
from astroinfer.runtime.compilation import compiled

HOST_SCRIPT = """
import json, os, sys, warnings
import jax, jax.numpy as jnp, numpy as np
from jax._src import compilation_cache

def get_state():
    return [
        dict(jax.config.values), dict(os.environ), compilation_cache._cache,
        jax.random.normal(jax.random.key(0), (3,)).tolist(), np.random.get_state()[1].tolist(),
        jax.jit(lambda x: jax.lax.lgamma(x)).lower(2.0).as_text(),
        [item for item in warnings.filters if "persistent" in str(item)],
    ]

before = get_state()
import astroinfer, astroinfer.sdk, host_plugin
astroinfer.fit
jax.config.update("jax_enable_x64", False)
run = astroinfer.fit("coin", {"heads": np.arange(30) < 9}, seed=1, ess=100)
astroinfer.models("model.py")
model = next(module for name, module in sys.modules.items() if name.startswith("astroinfer_model_"))
astroinfer.plugins.check(host_plugin)
after = get_state()
after[0] = {name: after[0][name] for name in before[0]}
json.dump({"changed": [repr(new) for old, new in zip(before, after) if old != new],
           "draws": run.draws["p"].tolist(),
           "constants": [model.EPOCH.item(), host_plugin.EPOCH.item()]}, sys.stdout)
"""
CONSTANT = "import jax.numpy as jnp\nEPOCH = jnp.array(2450000.123)\n"
MODEL = """
import numpyro.distributions as dist
priors, observed = {"mu": "Normal(0, 1)"}, "x"
def measurement(mu):
    return dist.Normal(mu + EPOCH, 1)
"""


def test_a_float32_host_is_unchanged_and_gets_float64_results(tmp_path):
    (tmp_path / "host_plugin.py").write_text(CONSTANT)
    (tmp_path / "model.py").write_text(CONSTANT + MODEL)
    result = json.loads(subprocess.check_output([sys.executable, "-c", HOST_SCRIPT], cwd=tmp_path))
    expected = astroinfer.fit("coin", {"heads": np.arange(30) < 9}, seed=1, ess=100).draws["p"]
    assert result["changed"] == []
    assert result["constants"] == [2450000.123] * 2
    assert result["draws"] == expected.tolist()


def test_worker_threads_are_in_the_scope_and_host_threads_are_not(monkeypatch):
    monkeypatch.setattr(threads, "get_core_count", lambda: 2)
    dtypes = threads.thread_map(lambda _: jnp.result_type(float), range(2))
    host_thread = threading.Thread(target=lambda: dtypes.append(jnp.result_type(float)))
    host_thread.start()
    host_thread.join()
    assert dtypes == [np.float64, np.float64, np.float32]


def test_programs_and_their_callbacks_use_float64_outside_the_scope():
    def iterate(_, x):
        return jax.lax.fori_loop(0, 2, lambda i, x: jax.pure_callback(np.array, x, x + jnp.sin(x)), x)

    x = np.full(30_000, 2450000.123)  # large enough that XLA runs it on another thread
    with jax.enable_x64(False):
        result = np.asarray(compiled(iterate, None, x)(x))
    first_step = x + np.sin(x)
    np.testing.assert_allclose(result, first_step + np.sin(first_step), rtol=1e-14)
