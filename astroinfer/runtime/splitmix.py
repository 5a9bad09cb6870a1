"""SplitMix64 (Steele, Lea & Flood 2014) as a JAX random generator, for programs that run only briefly.

It has no loop, so it compiles several times faster than JAX's default, Threefry.
"""

import math
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_INCREMENT = np.uint64(0x9E3779B97F4A7C15)


def wrap_splitmix_key(key_data: Any) -> Any:
    """Return a JAX random key from `key_data`, two random uint32 values. It needs 64-bit mode."""
    return jax.random.wrap_key_data(key_data, impl=_define_generator())


def compute_uniform(seed: Any, index: Any) -> Any:
    """Return element `index` of the sequence of uniform deviates in [0, 1) of the uint64 `seed`."""
    bits = _mix_bits(seed + _INCREMENT * jnp.asarray(index, np.uint64))
    return (bits >> np.uint64(11)).astype(np.int64) * 2.0**-53


@cache
def _define_generator() -> Any:
    from jax.extend.random import define_prng_impl

    return define_prng_impl(
        key_shape=(2,),
        seed=lambda seed: _to_key_data(_mix_bits(seed.astype(np.uint64))),
        split=lambda key, shape: _to_key_data(_generate_bits(key, 64, shape)),
        random_bits=_generate_bits,
        fold_in=lambda key, index: _to_key_data(
            _mix_bits(_to_state(key) - _INCREMENT * jnp.asarray(index, np.uint64))
        ),
        name="splitmix64",
        tag="splitmix64",
    )


def _generate_bits(key_data: Any, bit_width: int, shape: Any) -> Any:
    counters = np.arange(1, math.prod(shape) + 1, dtype=np.uint64).reshape(shape)
    return _mix_bits(_to_state(key_data) + counters * np.array(_INCREMENT)).astype(f"uint{bit_width}")


def _mix_bits(state: Any) -> Any:
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return state ^ (state >> np.uint64(31))


def _to_state(key_data: Any) -> Any:
    return jax.lax.bitcast_convert_type(key_data, jnp.uint64)


def _to_key_data(state: Any) -> Any:
    return jax.lax.bitcast_convert_type(state, jnp.uint32)
