import textwrap

import pytest

HEADER = "import jax.numpy as jnp\nimport numpyro.distributions as dist\n"


@pytest.fixture
def write_model(tmp_path):
    """Return a function that writes a model file, in which `text` starts on line 4."""

    def write_model_file(text, name="model.py"):
        (tmp_path / name).write_text(HEADER + textwrap.dedent(text))
        return tmp_path / name

    return write_model_file
