"""Nanoseconds of CPU for one velocity, over 200 orbits of 5,000 epochs. Usage: kepler_kernel.py NAME."""

import json
import sys
import time

import numpy as np

rng = np.random.default_rng(0)
times = np.sort(rng.uniform(0, 5000, 5000))
orbits = rng.uniform([1, 1, 0, 0, 0], [500, 100, 0.95, 2 * np.pi, 2 * np.pi], (200, 5))


def build_kima_kernel():
    import kima

    time_list = times.tolist()  # its binding converts a list fastest
    return lambda: [kima.keplerian(time_list, *orbit, 0.0) for orbit in orbits.tolist()]


def build_radvel_kernel():
    from radvel.kepler import rv_drive

    return lambda: [rv_drive(times, [p, -m * p / (2 * np.pi), e, w, k]) for p, k, e, w, m in orbits]


def build_astroinfer_kernel():
    from astroinfer.runtime.compilation import compiled
    from astroinfer_rv.model.kepler import compute_velocity

    program = compiled(
        lambda _, times, orbit: compute_velocity(times, *orbit[:, None]), None, times, orbits[0]
    )
    return lambda: [np.asarray(program(times, orbit)) for orbit in orbits]


if __name__ == "__main__":
    compute_velocities, nanoseconds = (
        {"kima": build_kima_kernel, "radvel": build_radvel_kernel, "astroinfer": build_astroinfer_kernel}[
            sys.argv[1]
        ](),
        [],
    )
    for _ in range(20):
        start = time.process_time()
        velocities = compute_velocities()
        nanoseconds.append((time.process_time() - start) / len(orbits) / len(times) * 1e9)
    print(json.dumps({"ns": np.median(nanoseconds), "velocities": np.array(velocities)[:, ::500].tolist()}))
