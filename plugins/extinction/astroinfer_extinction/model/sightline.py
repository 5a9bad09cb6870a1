"""A fitted sightline, as a source of draws of its cells."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from astroinfer.sdk import Data, Draws, Problem
from astroinfer_extinction.model.likelihood import build_problem_constants
from astroinfer_extinction.model.profiles import Cells, Profile, stack_vector_draws


@dataclass(frozen=True)
class FittedSightline:
    """The law and the constants of a sightline, with flat posterior draws by base name."""

    profile: Profile
    constants: Data
    params: Data
    _cache: dict[int, list]

    @classmethod
    def from_problem(cls, problem: Problem, draws: Draws) -> FittedSightline:
        """Combine `problem` with the `draws` of its fit, by parameter name."""
        params = stack_vector_draws({name: np.ravel(values) for name, values in draws.items()})
        profile = Profile(problem.options["profile"], "parallax" in problem.data.columns)
        return cls(profile, build_problem_constants(problem), params, {})

    def draw_cells(self, rows: Any, count: int) -> list[tuple[Cells, Any, float]]:
        """Return `count` draws of the cells, outlier parameters and zero point, which all `rows` share."""
        if count not in self._cache:
            draws = []
            for index in np.linspace(0, len(self.params["sigma_e"]) - 1, count).astype(int):
                params = {name: values[index] for name, values in self.params.items()}
                grid = self.profile.build_grid(params, self.constants)
                draws.append((grid.cells, grid.outlier_params, params.get("zero_point", 0.0)))
            self._cache[count] = draws
        return self._cache[count]
