import dataclasses
import inspect

import jax
import numpy as np
import optax

import nvdp_jax
from nvdp_jax._training import fine_tuning, optimisation
from nvdp_jax._training.options import TrainingOptions


def test_each_keyword_of_train_belongs_to_exactly_one_group():
    groups = [field.type for field in dataclasses.fields(TrainingOptions) if field.init]
    grouped = [field.name for group in groups for field in dataclasses.fields(group)]
    assert sorted([*grouped, "data", "encoder"]) == sorted(inspect.signature(nvdp_jax.train).parameters)


def test_the_schedule_warms_up_and_decays_with_a_traced_length():
    rates = jax.jit(lambda steps: optimisation.warm_up_then_decay(2.0, steps)(np.array([0, 2, 50, 99])))(100)
    np.testing.assert_allclose(rates, [2 / 6, 1, 1, 0.02], rtol=1e-4)


def test_fine_tuning_clips_the_receiver_apart_from_the_rest():
    def tree(encoder, head, receiver):
        return {"encoder": {"w": encoder}, "network": {"head": head, "receiver": receiver}}

    @jax.jit
    def first_moments(gradient):
        optimiser = fine_tuning._optimiser(1e-3, count=0, steps=10)
        _, state = optimiser.update(gradient, optimiser.init(gradient))
        return jax.tree.leaves([mu for _, mu in optax.tree.get_all_with_path(state, "mu")])

    # Adam's first moment is a tenth of the clipped gradient.
    np.testing.assert_allclose(first_moments(tree(3.0, 4.0, 0.5)), [0.06, 0.08, 0.05], rtol=1e-5)
    np.testing.assert_allclose(first_moments(tree(0.3, 0.4, 50.0)), [0.03, 0.04, 0.1], rtol=1e-5)
