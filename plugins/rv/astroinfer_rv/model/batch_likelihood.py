"""The sampler's likelihood of many draws: the padding and chunking around the two compiled solvers.

The solvers depend on neither the priors nor the coordinates, so fits of other stars and counts share them.
"""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from astroinfer.sdk import Data, Params, compiled, pad, thread_map
from astroinfer_rv.model import linear_solver, process_solver
from astroinfer_rv.model.noise import ABSENT_COMPONENTS, compute_covariance, describe_rows

_UNUSED_ORBIT = (1.0, 0.0, 0.0, 0.0, 0.0)
_PROCESS_BATCH_SIZE, _MIN_PROCESS_ROWS = 32, 256


class BatchLikelihood:
    """The likelihood of one data set, as a function of the nonlinear parameters and whitened linear ones.

    Parameters
    ----------
    data
        The row arrays in time order, and the constants.
    columns
        Shape (n, f + 1): the linear terms that no orbit affects, then the velocities; in m/s.
    noise
        The option ``noise``.
    fixed_kernel
        The parameters of a dense kernel, if they are all fixed and there is one instrument. The covariance is
        then diagonalised once.
    """

    def __init__(
        self, data: Data, columns: np.ndarray, noise: str, fixed_kernel: Params | None = None
    ) -> None:
        row_count, self.is_padded = len(columns), noise == "auto"
        rows = {name: data[name] for name in ("time", "rv_error")}
        constants = {name: np.asarray(data[name], dtype=float) for name in ("epoch", "centre")}
        if self.is_padded:  # this program compiles slowly, and a few more columns cost little
            columns = np.insert(columns, [-1] * (-columns.shape[1] % 4), 0.0, axis=1)
        if noise in ("auto", "sho"):
            self.solver, self.batch_size, self.chunk_size = (
                process_solver.solve_draws,
                _PROCESS_BATCH_SIZE,
                128,
            )
            length = _MIN_PROCESS_ROWS * 4 ** int(
                np.ceil(np.log(max(row_count / _MIN_PROCESS_ROWS, 1)) / np.log(4))
            )
            rows["time_step"], rows["state_scale"], rows["state_mask"] = describe_rows(data, noise == "auto")
            rows["instrument_index"] = data["instrument"].argmax(axis=1).astype(float)
            rows["gain_mask"] = data.get("gain_mask", np.ones(row_count))
            constants["row_count"] = np.asarray(row_count)
        else:
            granularity = max(8, 1 << max(row_count.bit_length() - 3, 0))
            length, is_dense = (
                -(-row_count // granularity) * granularity,
                noise != "white" and not fixed_kernel,
            )
            self.solver, rows["instrument"] = linear_solver.solve_draws, data["instrument"]
            self.batch_size = 1 if is_dense else int(np.clip(1 << (4096 // length).bit_length(), 8, 256))
            self.chunk_size = max(self.batch_size, 512 if length < 64 else 64 if is_dense else 128)
        if fixed_kernel:
            covariance = compute_covariance({**fixed_kernel, "jitter": np.zeros(1)}, data)
            rows["eigenvalues"], eigenvectors = np.linalg.eigh(covariance)
            constants["eigenvectors"] = np.pad(eigenvectors, (0, length - row_count))
        rows = {name: pad(column, length) for name, column in (rows | {"columns": columns}).items()}
        self.data = jax.device_put(rows | constants | {"weight": 1.0 * (np.arange(length) < row_count)})

    def evaluate_draws(self, inputs: Mapping[str, Any], z: np.ndarray) -> np.ndarray:
        """Evaluate the likelihood.

        Parameters
        ----------
        inputs
            With a leading axis of draws: ``noise``, its parameters by base name; ``linear_orbits`` and
            ``other_orbits``, each planet's period, K, e, ω and mean anomaly, shape (draws, planets, 5); and
            ``scales`` of the f terms. A linear orbit's K is the scale of its two amplitudes.
        z
            Whitened coordinates: the linear orbits' cosine amplitudes, their sine amplitudes, the f terms.

        Returns
        -------
        ndarray
            One row per draw: the log-likelihood, the log Jacobian, then the coefficients over the scales.
        """
        orbits, noise, count = inputs["linear_orbits"], dict(inputs["noise"]), len(z)
        planet_count, padding = orbits.shape[1], 0
        if self.is_padded:
            padding = planet_count % 2 if planet_count else 2
            orbits = np.concatenate([orbits, np.broadcast_to(_UNUSED_ORBIT, (count, padding, 5))], axis=1)
            noise = {name: np.full(count, value) for name, value in ABSENT_COMPONENTS.items()} | noise
            jitter = inputs["noise"]["jitter"]
            noise["jitter"] = np.pad(jitter, ((0, 0), (0, -jitter.shape[1] % 4)))
        columns = np.arange(z.shape[1])
        columns += padding * ((columns >= planet_count).astype(int) + (columns >= 2 * planet_count))
        scales, padded_z = np.zeros((2, count, 2 * orbits.shape[1] + self.data["columns"].shape[1] - 1))
        scales[:, columns] = np.hstack([*[inputs["linear_orbits"][..., 1]] * 2, inputs["scales"]])
        padded_z[:, columns] = z
        padded = {**inputs, "linear_orbits": orbits, "noise": noise, "scales": scales, "z": padded_z}

        def slice_chunk(start: int) -> Any:
            return jax.tree.map(lambda x: pad(x[start : start + self.chunk_size], self.chunk_size), padded)

        program = compiled(self.solver, self.batch_size, self.data, slice_chunk(0), portable=True)
        starts = range(0, count, self.chunk_size)
        results = np.concatenate(thread_map(lambda i: np.asarray(program(self.data, slice_chunk(i))), starts))
        return results[:count, np.append([0, 1], 2 + columns)]
