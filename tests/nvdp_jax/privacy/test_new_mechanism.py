"""A new release mechanism needs only a subclass of `Limits` and a line in the table of kinds."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import nvdp_jax
from accounting._shared import Cost
from nvdp_jax import Posterior, Sample
from nvdp_jax._privacy import mechanisms
from nvdp_jax._privacy.limits import Limits


@dataclasses.dataclass(frozen=True, kw_only=True)
class Laplace(Limits):
    """Means in [-1, 1], with Laplace noise of this scale."""

    scale: float

    _pure, _name = True, "laplace"

    def _epsilon(self, *, delta, releases):
        return self._cost(delta=delta).times(releases).epsilon

    def _cost(self, *, delta):
        return Cost(epsilon=2 * self.slots * self.dim / self.scale)

    def _split(self, releases, *, delta):
        return dataclasses.replace(self, scale=self.scale * releases)

    def _release(self, random, posterior):
        noise = random.log_uniform(posterior.mean.shape) - random.log_uniform(posterior.mean.shape)
        return Sample(np.clip(np.nan_to_num(posterior.mean), -1, 1) + self.scale * noise)

    def _clip(self, posterior):
        return posterior._replace(mean=jnp.clip(posterior.mean, -1, 1))

    def _squash(self, posterior):
        return posterior._replace(mean=jnp.tanh(posterior.mean))

    def _sampler(self, *, warm_up=False):
        def draw(scale, key, posterior):
            return Sample(posterior.mean + scale * jax.random.laplace(key, posterior.mean.shape))

        return jax.tree_util.Partial(draw, self.scale)


def test_it_is_calibrated_stored_split_released_and_sampled(monkeypatch):
    def calibrate(epsilon, *, delta, slots, dim):
        return Laplace(slots=slots, dim=dim, scale=2 * slots * dim / epsilon)

    monkeypatch.setitem(mechanisms._KINDS, "laplace", mechanisms._Kind(Laplace, calibrate))
    stored = mechanisms.Mechanism.calibrate("laplace", 4.0, delta=1e-5, slots=None, dim=2).to_dict()
    assert stored == {"name": "laplace", "slots": 1, "dim": 2, "scale": 1.0}
    mechanism = mechanisms.Mechanism.from_dict(json.loads(json.dumps(stored))).per_person(2)
    assert (mechanism.record().epsilon, mechanism.record().delta) == pytest.approx((4, 0))

    posterior = Posterior(np.full((2000, 1, 2), 5.0), np.zeros((2000, 1, 2)))
    released, _ = mechanism.draw(posterior, no_privacy=False, insecure_seed=0)
    sampled = jax.jit(nvdp_jax.sample, static_argnums=2)(jax.random.key(0), posterior, mechanism.limits)
    for drawn in (released, sampled):
        assert stats.kstest(np.ravel(drawn.z), stats.laplace(1, 2).cdf).pvalue > 1e-3
