"""The published models (arXiv 2601.02307, 2603.09583) and their baselines. None has a certificate.

Stored models depend on these layers' names and sizes.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from _dp_io import checks
from nvdp_jax._networks.denoising_attention import DenoisingAttention
from nvdp_jax._networks.nvib import NVIB, kl_dirichlet, kl_gaussian
from nvdp_jax._networks.pooling import Head, masked_mean
from nvdp_jax._privacy.box import Bounds, clip_posterior, published_bounds
from nvdp_jax._privacy.posteriors import Posterior, Sample, noiseless
from nvdp_jax._privacy.releasing import sample

NAMES = ("paper", "vib")
RULES = ("mean", "std", "alpha")
VIB_DIM = 128
_START_ALPHA = 0.5  # where in its range the median pseudo-count starts
_IGNORED = -1e4  # a log pseudo-count so low that attention never reads its component


@dataclasses.dataclass(frozen=True, kw_only=True)
class PublishedOptions:
    """Which published model this is. A clipping rule that is None or False is switched off."""

    name: str
    noisy: bool = True
    mean_norm: float | None = None
    std_floor: bool = False
    alpha_min: float = 0.0
    alpha_max: float | None = None
    kl_weight: float = 0.01

    def __post_init__(self) -> None:
        checks.non_negative("the KL weight", self.kl_weight)
        self.bounds(1, 1)  # raises if a limit is out of range

    @classmethod
    def from_options(
        cls,
        name: str,
        *,
        no_privacy: bool,
        no_clipping: bool,
        skip_rules: Sequence[str],
        mean_norm: float | None,
        alpha_min: float | None,
        alpha_max: float | None,
        kl_weight: float | None,
    ) -> "PublishedOptions":
        """From the flags of `nvdp train`. A limit must be given exactly when its rule is on."""
        if unknown := set(skip_rules) - set(RULES):
            raise ValueError(f"--skip-rule must be one of {', '.join(RULES)}; got {min(unknown)!r}")
        off = set(skip_rules)
        if no_clipping or no_privacy or name == "vib":
            off = set(RULES)
        for rule, option, value in (
            ("mean", "--mean-norm", mean_norm),
            ("alpha", "--alpha-max", alpha_max),
            ("alpha", "--alpha-min", alpha_min),
        ):
            if rule in off and value is not None:
                raise ValueError(f"{option} sets a clipping rule that the other options switch off")
            if rule not in off and value is None and option != "--alpha-min":
                raise ValueError(f"--mechanism paper needs {option}, or --skip-rule {rule}, or --no-clipping")
        return cls(
            name=name,
            noisy=not no_privacy,
            mean_norm=mean_norm,
            std_floor="std" not in off,
            alpha_min=alpha_min or 0.0,
            alpha_max=alpha_max,
            kl_weight=cls.kl_weight if kl_weight is None else kl_weight,
        )

    def bounds(self, slots: int, dim: int) -> Bounds:
        """The box of all three rules. A rule that is off gets an arbitrary limit, which `clip` ignores."""
        return published_bounds(
            slots=slots,
            dim=dim,
            mean_norm=1.0 if self.mean_norm is None else self.mean_norm,
            alpha_min=self.alpha_min,
            alpha_max=1.0 if self.alpha_max is None else self.alpha_max,
        )

    def clip(self, posterior: Posterior) -> Posterior:
        clipped = clip_posterior(posterior, self.bounds(*posterior.mean.shape[-2:]))
        return Posterior(
            mean=posterior.mean if self.mean_norm is None else clipped.mean,
            log_std=clipped.log_std if self.std_floor else posterior.log_std,
            log_alpha=posterior.log_alpha if self.alpha_max is None else clipped.log_alpha,
        )


class ForwardPass(NamedTuple):
    posterior: Posterior
    sample: Sample
    outputs: jax.Array
    receiver_outputs: jax.Array | None  # from the sample alone; None if `outputs` already are
    kl: jax.Array


class TokenNetwork(nn.Module):
    """NVDP: the prior's component, then one for each token, read by denoising attention with no residual.

    As published, the queries are the clean states and the mean uses the true mask, so `outputs` is not a
    function of the sample. `receiver` is ours: it reads the sample alone, and passes no gradient back.
    """

    paper: PublishedOptions
    outputs: int
    width: int
    heads: int

    def setup(self) -> None:
        # A clamp passes no gradient, so the deviations start just above their floor.
        std = NVIB.initial_std
        if self.paper.std_floor:
            std = 1.05 * self.paper.bounds(1, 1).std[0]
        self.nvib = NVIB(self.width, self.width // self.heads, initial_std=std)
        self.attention = DenoisingAttention(self.width, self.heads)
        self.attention_norm, self.mlp_norm = nn.LayerNorm(), nn.LayerNorm()
        self.mlp_in, self.mlp_out = nn.Dense(4 * self.width), nn.Dense(self.width)
        self.head = nn.Dense(self.outputs, kernel_init=nn.initializers.normal(0.02))
        self.receiver = Head(self.outputs)

    def posterior(self, states: jax.Array, mask: jax.Array) -> Posterior:
        """[B, 1 + T, H], clipped. Padding has a pseudo-count of 0."""

        def behind_prior(field: jax.Array) -> jax.Array:
            return jnp.concatenate([jnp.zeros_like(field[:, :1]), field], axis=1)

        mean, log_std, log_alpha = self.paper.clip(jax.tree.map(behind_prior, self.nvib(states)))
        assert log_alpha is not None
        if not self.paper.noisy:
            log_alpha = log_alpha.at[:, 0].set(_IGNORED)
        keep = jnp.pad(mask, ((0, 0), (1, 0)), constant_values=True)
        return Posterior(
            jnp.where(keep[..., None], mean, 0.0),
            jnp.where(keep[..., None], log_std, 0.0),
            jnp.where(keep, log_alpha, -jnp.inf),
        )

    def __call__(self, key: jax.Array, states: jax.Array, mask: jax.Array) -> ForwardPass:
        posterior = self.posterior(states, mask)
        drawn = _draw(self.paper, key, posterior)
        x = self.attention_norm(self.attention(states, drawn))
        x = self.mlp_norm(x + self.mlp_out(nn.gelu(self.mlp_in(x))))
        tokens = jax.tree.map(lambda field: field[:, 1:], posterior)
        kl = jnp.zeros(len(x))
        if self.paper.noisy:
            kl = kl_gaussian(tokens, mask) + kl_dirichlet(tokens, mask)
        return ForwardPass(
            posterior=posterior,
            sample=drawn,
            outputs=self.head(masked_mean(x, mask)),
            receiver_outputs=self.receiver(jax.lax.stop_gradient(drawn)),
            kl=kl,
        )

    def centred(self, params: Any, states: jax.Array, mask: jax.Array) -> Any:
        """`params`, with the typical pseudo-count of these tokens moved to half its ceiling.

        The published bias of -10 suits one size of state. With smaller ones every count is so near 0 that a
        sample keeps a single token, and with larger ones all lie past the clamp.
        """
        raw: Any = self.apply({"params": params}, states, method=lambda network, x: network.nvib(x))
        low, high = self.paper.bounds(1, 1).alpha or (0.0, 1.0)
        median = jnp.nanmedian(jnp.where(mask, raw.log_alpha, jnp.nan))
        shift = math.log(low + _START_ALPHA * (high - low)) - median
        linear = params["nvib"]["alpha_linear"]
        return params | {"nvib": params["nvib"] | {"alpha_linear": linear | {"bias": linear["bias"] + shift}}}


class VibNetwork(nn.Module):
    """The Gaussian-only baseline: one pooled vector, a learned prior, and a head that reads the sample."""

    paper: PublishedOptions
    outputs: int
    width: int

    def setup(self) -> None:
        self.mlp_in, self.mlp_out = nn.Dense(self.width), nn.Dense(2 * VIB_DIM)
        self.prior = self.param("prior", nn.initializers.zeros, (2, VIB_DIM))
        self.receiver = Head(self.outputs)

    def posterior(self, states: jax.Array, mask: jax.Array) -> Posterior:
        hidden = nn.gelu(self.mlp_in(masked_mean(states, mask)))
        mean, raw_std = jnp.split(self.mlp_out(hidden)[:, None], 2, axis=-1)
        return Posterior(mean, jnp.log(nn.softplus(raw_std) + 1e-6))

    def __call__(self, key: jax.Array, states: jax.Array, mask: jax.Array) -> ForwardPass:
        mean, log_std, _ = posterior = self.posterior(states, mask)
        drawn = _draw(self.paper, key, posterior)
        gap, log_ratio = (mean - self.prior[0]) * jnp.exp(-self.prior[1]), 2 * (log_std - self.prior[1])
        kl = jnp.mean(gap**2 + jnp.expm1(log_ratio) - log_ratio, axis=(1, 2)) / 2
        if not self.paper.noisy:
            kl = jnp.zeros_like(kl)
        return ForwardPass(posterior, drawn, self.receiver(drawn), receiver_outputs=None, kl=kl)


PublishedNetwork = TokenNetwork | VibNetwork


def network(paper: PublishedOptions, *, outputs: int, width: int, heads: int) -> PublishedNetwork:
    if paper.name == "vib":
        return VibNetwork(paper, outputs, width)
    return TokenNetwork(paper, outputs, width, heads)


def _draw(paper: PublishedOptions, key: jax.Array, posterior: Posterior) -> Sample:
    return sample(key, posterior) if paper.noisy else noiseless(posterior)
