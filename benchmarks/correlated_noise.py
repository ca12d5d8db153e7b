"""The noise that one pass of private SGD leaves in the final model. It is computed without training."""

import functools

import numpy as np
from scipy import optimize

import dp_jax
from _dp_io import cli
from dp_jax._shared import deviation_of_sum

from harness import tables

EPSILON, DELTA, BATCH, MOMENTUM = 4.0, 1e-6, 64, 0.9

app = cli.new_app(__doc__)


def row(records: int) -> dict[str, str]:
    steps = -(-records // BATCH)
    # Through the velocity, a step's mean goes on moving the parameters until the run ends.
    weights = np.cumsum(MOMENTUM ** np.arange(steps))[::-1]
    calibrated = functools.partial(dp_jax.Gaussian.calibrate, EPSILON, delta=DELTA, clip_norm=1.0)

    def left(correlation: float | dp_jax.BufferedToeplitz) -> float:
        return deviation_of_sum(calibrated(batch_size=BATCH, correlation=correlation), weights)

    best = optimize.minimize_scalar(left, bounds=(0, 0.9999))
    buffers = dp_jax.BufferedToeplitz.fit(steps, momentum=MOMENTUM)
    plan = dp_jax.Plan(
        records=records,
        batch_size=BATCH,
        epochs=steps * BATCH / records,
        adjacency="replace_one",
        epsilon=EPSILON,
        delta=DELTA,
        clip_norm=1.0,
    )
    return {
        "steps": str(steps),
        "independent": f"{left(0.0):.2f}",
        "correlation 0.9": f"{left(0.9):.2f}",
        "the best number": f"{best.fun:.2f} (at {best.x:.3f})",
        "fitted buffers": f"{left(buffers):.2f} (with {len(buffers.decays)})",
        "a plan": f"{plan.noise_multiplier * np.linalg.norm(weights) / BATCH:.2f}",
    }


@app.command()
def main() -> None:
    table = {f"{records:,}": row(records) for records in (1024, 10_000, 50_000)}
    tables.show("The noise's deviation in each parameter, in clip norms times the learning rate", table)


if __name__ == "__main__":
    cli.run(app)
