import importlib
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from astroinfer.runtime.compilation import bucket, compiled, discard_reloaded_programs, tight_loop

SCRIPT = """
import numpy, shape
from astroinfer.runtime.compilation import compiled
print(compiled(shape.scale, None, numpy.ones(2), portable=True)(numpy.ones(2))[0])
"""


def test_trace_cache_is_invalidated_by_source_change_or_corruption(tmp_path):
    def run_script(factor):
        (tmp_path / "shape.py").write_text(
            f"def scale(_, x):\n    print('traced')\n    return {factor} * x\n"
        )
        environment = os.environ | {"ASTROINFER_CACHE": str(tmp_path / "cache")}
        command = [sys.executable, "-B", "-c", SCRIPT]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).split()

    assert run_script(2) == ["traced", "2.0"]
    assert run_script(2) == ["2.0"]
    assert run_script(3) == ["traced", "3.0"]
    for file in (tmp_path / "cache").glob("*/*"):
        file.write_bytes(file.read_bytes()[:40])
    assert run_script(3) == ["traced", "3.0"]


def test_a_closure_is_never_cached_as_a_trace():
    with pytest.raises(TypeError, match="module-level"):
        compiled(lambda _, x: x, None, 1.0, portable=True)


def test_padding_is_shared_and_bounded():
    assert [bucket(n) for n in (1, 64, 65, 257, 401, 512)] == [64, 64, 128, 512, 512, 512]
    assert all(n <= bucket(n) <= 1.25 * n for n in (1025, 5000, 10**6))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_elementary_functions_match_numpy_under_compiler_options(dtype):
    names = "sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arctanh exp expm1 log log1p cbrt sqrt"
    x = np.linspace(0.01, 0.99, 256, dtype=dtype)
    actual = compiled(lambda _, x: [getattr(jnp, name)(x) for name in names.split()], None, x)(x)
    for name, values in zip(names.split(), actual, strict=True):
        np.testing.assert_allclose(values, getattr(np, name)(x), rtol=100 * np.finfo(dtype).eps, err_msg=name)


def test_the_gamma_functions_match_scipy():
    x = np.geomspace(1e-6, 1e9, 256)
    actual = compiled(lambda _, x: [jax.lax.lgamma(x), jax.lax.digamma(x)], None, x)(x)
    np.testing.assert_allclose(actual, [special.gammaln(x), special.digamma(x)], rtol=1e-10, atol=1e-13)


def test_tight_loop_matches_closed_form():
    x, count = np.arange(4.0), np.int64(5)
    program = compiled(lambda _, x, count: tight_loop(count, lambda i, x: 2 * x + i, x), None, x, count)
    assert program(x, count).tolist() == (32 * x + 26).tolist()


EDITING_SCRIPT = """
import importlib, pathlib, numpy, shape
from astroinfer.runtime.compilation import compiled

def run():
    print(compiled(shape.scale, None, numpy.ones(2), portable=True)(numpy.ones(2))[0])

pathlib.Path("shape.py").write_text("def scale(_, x):\\n    return 30 * x\\n")
run()
importlib.reload(shape)
run()
"""


def test_the_loaded_code_runs_and_no_stale_trace_is_stored(tmp_path):
    (tmp_path / "shape.py").write_text("def scale(_, x):\n    return 2 * x\n")
    environment = os.environ | {"ASTROINFER_CACHE": str(tmp_path / "cache")}
    command = [sys.executable, "-B", "-c", EDITING_SCRIPT]
    assert subprocess.check_output(command, cwd=tmp_path, env=environment).split() == [b"2.0", b"30.0"]
    assert not list(tmp_path.glob("cache/traced/*"))


def test_reloading_a_helper_module_discards_the_programs_in_memory(tmp_path, monkeypatch):
    (tmp_path / "reloaded_helper.py").write_text("FACTOR = 2\n")
    monkeypatch.syspath_prepend(tmp_path)
    helper, x = importlib.import_module("reloaded_helper"), np.ones(1)
    monkeypatch.setattr(jax, "clear_caches", lambda: None)  # other tests share JAX's own caches

    def scale(_, x):
        return helper.FACTOR * x

    discard_reloaded_programs(["reloaded_helper"])
    assert compiled(scale, None, x)(x)[0] == 2
    (tmp_path / "reloaded_helper.py").write_text("FACTOR = 30\n")
    discard_reloaded_programs([importlib.reload(helper).__name__])
    assert compiled(scale, None, x)(x)[0] == 30
