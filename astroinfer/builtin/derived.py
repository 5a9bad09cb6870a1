"""The further quantities that a user's ``derived`` function computes from each draw."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from astroinfer.builtin.user_function import FunctionError, UserFunction
from astroinfer.builtin.user_model import UserModel
from astroinfer.errors import create_unknown_name_error
from astroinfer.model.definition import Draws
from astroinfer.model.names import by_base
from astroinfer.model.parameters import Parameter
from astroinfer.runtime.compilation import compiled, pad

_BATCH_SIZE = 512
_EXAMPLE_VALUE = 0.6


class DerivedQuantities:
    """The results of ``derived``, which describes one draw, in JAX or in NumPy.

    Parameters
    ----------
    user_model
        A model that defines ``derived``.
    names
        The full names of the parameters.
    shapes
        The shape of each array parameter by base name, where that is not a vector.

    Attributes
    ----------
    parameters
        A derived `Parameter` for each element of the results.
    """

    def __init__(
        self, user_model: UserModel, names: Sequence[str], shapes: Mapping[str, tuple[int, ...]] | None = None
    ) -> None:
        self._model = user_model
        self._function = UserFunction("derived", user_model.location, user_model.namespace["derived"])
        groups = by_base({name: name for name in names}, list)
        for name in (name for name in self._function.required if name not in groups):
            raise user_model.create_error(
                f"derived(): {create_unknown_name_error('parameter', name, groups)}"
            )
        self._inputs = {base: np.array(groups[base]) for base in self._function.defaults if base in groups}
        self._inputs = {
            base: elements.reshape((shapes or {}).get(base, elements.shape))
            for base, elements in self._inputs.items()
        }
        example = {
            base: np.full(elements.shape, _EXAMPLE_VALUE)[()] for base, elements in self._inputs.items()
        }
        self._shapes: dict[str, tuple[int, ...]] = {}
        try:
            jax.eval_shape(self._compute_vector, example)
            self._is_traceable = True
        except FunctionError:
            with np.errstate(all="ignore"):
                self._compute_vector(example, np)
            self._is_traceable = False
        for name in (name for name in self._shapes if name in groups or name in ("chain", "draw")):
            raise user_model.create_error(
                f"derived() returns '{name}', a name that is taken. Choose another."
            )
        units = user_model.read_mapping("units")
        self.parameters = [
            Parameter(f"{name}[{','.join(map(str, index))}]" if shape else name, unit=units.get(name, ""))
            for name, shape in self._shapes.items()
            for index in np.ndindex(shape)
        ]

    def __call__(self, draws: Draws, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Return the derived draws by full name, with the shape of the arrays in `draws`."""
        draw_shape = np.shape(next(iter(draws.values())))
        count = math.prod(draw_shape)
        inputs = {
            base: np.stack([np.ravel(draws[name]) for name in elements.flat], axis=-1).reshape(
                count, *elements.shape
            )
            for base, elements in self._inputs.items()
        }
        if self._is_traceable and inputs:
            batches = [
                {
                    base: pad(values[start : start + _BATCH_SIZE], _BATCH_SIZE)
                    for base, values in inputs.items()
                }
                for start in range(0, count, _BATCH_SIZE)
            ]
            program = compiled(_compute_batch, self, batches[0])
            table = np.concatenate([program(batch) for batch in batches])[:count]
        else:
            with np.errstate(all="ignore"):
                rows = ({base: values[i] for base, values in inputs.items()} for i in range(count))
                table = np.array([self._compute_vector(row, np) for row in rows])
        for parameter, column in zip(self.parameters, table.T, strict=True):
            if not np.isfinite(column).all():
                raise self._model.create_error(
                    f"derived() gives {parameter.name} no finite value for "
                    f"{np.mean(~np.isfinite(column)):.1%} "
                    "of the draws. Define it for every value that the priors allow."
                )
        return {
            p.name: column.reshape(draw_shape) for p, column in zip(self.parameters, table.T, strict=True)
        }

    def _compute_vector(self, arguments: Mapping[str, Any], xp: Any = jnp) -> Any:
        result = self._function(arguments)
        if not (isinstance(result, Mapping) and result and all(str(name).isidentifier() for name in result)):
            raise self._model.create_error('derived() must return a dict by name, such as {"ratio": a / b}.')
        try:
            arrays = {name: xp.asarray(value, float) for name, value in result.items()}
        except (TypeError, ValueError) as error:
            raise self._function.convert_error(error) from None
        self._shapes = {name: array.shape for name, array in arrays.items()}
        return xp.concatenate([array.ravel() for array in arrays.values()])


def _compute_batch(derived: DerivedQuantities, batch: Mapping[str, Any]) -> Any:
    return jax.vmap(derived._compute_vector)(dict(batch))
