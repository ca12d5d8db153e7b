"""Who races whom, and for which target."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from races import timing
from races.timing import Contestant

OURS, PRODUCTS = "dp-jax", "matrix products"
ENCODERS = {"MiniLM": "sentence-transformers/all-MiniLM-L6-v2", "BERT-base": "google-bert/bert-base-uncased"}
GB = 1e9


class Target(NamedTuple):
    """`team`'s figure is at most `limit`, or `limit` times the best figure of the teams `against`."""

    team: str
    against: Sequence[str]
    limit: float
    figure: str = "seconds"


class Race(NamedTuple):
    title: str
    contestants: Sequence[Contestant]
    targets: Sequence[Target] = ()
    tolerance: float = 2e-3
    timed: bool = True


@dataclasses.dataclass(frozen=True)
class Options:
    vit: str
    batch: int
    peer_microbatch: int
    glue: Path | None
    scratch: Path


def _prepare(builder: str, **options: Any) -> None:
    timing.measure([Contestant("", builder, options)], rounds=0, tolerance=0)


def _tent(title: str, model: str, precision: str, limit: float, options: Options) -> Race:
    """Rounding moves single gradients in bfloat16, so there the updates agree only roughly."""
    shared = {"model": model, "batch": options.batch, "precision": precision}
    peer = shared | {"microbatch": options.peer_microbatch}
    contestants = [
        Contestant(OURS, "races.adaptation.method", shared | {"private": True}, "private", "private update"),
        Contestant("Opacus", "races.pytorch.tent", peer | {"private": True}, "private", "private update"),
        Contestant("PyTorch", "races.pytorch.tent", peer | {"private": False}, "not private"),
        Contestant(PRODUCTS, "races.adaptation.products", {"precision": precision}, "JAX"),
        Contestant(PRODUCTS, "races.pytorch.products", {"precision": precision}, "PyTorch"),
    ]
    targets = [Target(OURS, [team], limit) for team in ("Opacus", "PyTorch")[: 2 if limit < 1 else 1]]
    tolerance = 2e-3 if precision == "float32" else 0.25
    return Race(f"Tent, {title}, batch {options.batch}, {precision}", contestants, targets, tolerance)


def vit(options: Options) -> Iterator[Race]:
    yield _tent("ViT", options.vit, "float32", 0.85, options)


def vit_mixed(options: Options) -> Iterator[Race]:
    yield _tent("ViT", options.vit, "bfloat16", 0.85, options)


def convnext(options: Options) -> Iterator[Race]:
    _prepare("races.pytorch.write_convnext", folder=(folder := str(options.scratch / "convnext")))
    yield _tent("ConvNeXt-T", folder, "float32", 1.0, options)


def methods(options: Options) -> Iterator[Race]:
    for name in ("tent", "eata", "sar", "deyo", "come"):
        shared = {"model": options.vit, "batch": 8, "precision": "float32"}
        ours = shared | {"name": name}
        plain = "plain update" if name == "tent" else None
        contestants = [
            Contestant("private", "races.adaptation.method", ours | {"private": True}),
            Contestant("original", "races.adaptation.method", ours | {"private": False}, computes=plain),
        ]
        if plain:
            peer = shared | {"private": False, "microbatch": options.peer_microbatch}
            contestants.append(Contestant("PyTorch", "races.pytorch.tent", peer, computes=plain))
        yield Race(f"{name}, ViT, batch 8, float32", contestants, [Target("private", ["original"], 1.05)])


def command(options: Options) -> Iterator[Race]:
    shared = {"model": options.vit, "records": 256}
    contestants = [
        Contestant("dp-tta adapt", "races.adaptation.command", shared | {"scratch": str(options.scratch)}),
        Contestant("bare steps", "races.adaptation.bare_steps", shared),
    ]
    yield Race("256 JPEGs, ViT", contestants, [Target("dp-tta adapt", ["bare steps"], 1.1)])


def memory(options: Options) -> Iterator[Race]:
    shared = {"model": options.vit, "scratch": str(options.scratch), "method": "tent", "window": 1}
    contestants = [
        Contestant(
            f"batch {size}", "races.adaptation.command", shared | {"records": size, "batch_size": size}
        )
        for size in (16, 256)
    ]
    targets = [Target("batch 256", ["batch 16"], 1.1, "memory"), Target("batch 256", [], 2.5 * GB, "memory")]
    yield Race("Memory of dp-tta adapt, ViT", contestants, targets, timed=False)


def _starts(title: str, builder: str, options: dict[str, Any], *targets: Target) -> Race:
    contestants = [Contestant(f"{which} start", builder, options) for which in ("first", "second")]
    half = Target("second start", ["first start"], 0.5, "compile")
    return Race(f"Starting {title}", contestants, [half, *targets], timed=False)


def _release_model(options: Options, name: str) -> dict[str, Any]:
    if options.glue is None:
        raise ValueError("releasing text needs --glue")
    place = {"folder": str(options.scratch / name), "glue": str(options.glue)}
    if not Path(place["folder"]).exists():
        _prepare("races.releases.write_model", encoder=ENCODERS[name], **place)
    return place


def starts(options: Options) -> Iterator[Race]:
    cache = {"cache": str(options.scratch / "cache")}
    adapt = {"model": options.vit, "records": 64, "scratch": str(options.scratch)} | cache
    yield _starts(
        "dp-tta adapt, ViT", "races.adaptation.command", adapt, Target("first start", [], 10, "compile")
    )
    yield _starts(
        "nvdp release, MiniLM",
        "races.releases.release",
        _release_model(options, "MiniLM") | {"rows": 500} | cache,
    )


def training(_: Options) -> Iterator[Race]:
    for model in ("MLP", "transformer"):
        entries: list[tuple[str, str, dict[str, Any], str]] = [
            *(
                (team, builder, {"microbatch": size}, f"microbatch {size or 256}")
                for team, builder in (
                    (OURS, "races.training_steps.ours"),
                    ("jax-privacy", "races.training_steps.jax_privacy"),
                )
                for size in (None, 32, 4)
            ),
            ("optax.contrib", "races.training_steps.optax_contrib", {}, ""),
            ("Opacus", "races.pytorch.training", {"ghost": False}, "hooks"),
            ("Opacus", "races.pytorch.training", {"ghost": True}, "ghost clipping"),
        ]
        contestants = [
            Contestant(team, builder, own | {"model": model}, setting, "update")
            for team, builder, own, setting in entries
        ]
        target = Target(OURS, ["jax-privacy", "optax.contrib", "Opacus"], 1.0)
        yield Race(f"A private training step, {model}, batch 256", contestants, [target])


def noise(_: Options) -> Iterator[Race]:
    contestants = [
        Contestant(team, "races.training_steps.noise", {"size": 10**7, "secure": team == OURS})
        for team in (OURS, "jax.random.normal")
    ]
    yield Race("Noise for 10 million parameters", contestants, [Target(OURS, ["jax.random.normal"], 3)])


def release(options: Options) -> Iterator[Race]:
    for (name, encoder), rows in zip(ENCODERS.items(), (4000, 1500), strict=True):
        place = _release_model(options, name)
        peer = {"encoder": encoder, "glue": place["glue"], "rows": rows}
        contestants = [
            Contestant(OURS, "races.releases.release", place | {"rows": rows}, computes="states"),
            *(
                Contestant(
                    "transformers", "races.pytorch.encode", peer | {"batch": size}, f"batch {size}", "states"
                )
                for size in (32, 128)
            ),
        ]
        yield Race(f"Releasing {rows:,} SST-2 rows, {name}", contestants, [Target(OURS, ["transformers"], 1)])


def pairs(_: Options) -> Iterator[Race]:
    small = Target(OURS, [], GB, "memory")
    for shared in (False, True):
        options = {"shared": shared}
        # Each of NumPy's 100 rows meets all 10,000 in both directions, so that is a fiftieth of the pairs.
        contestants = [
            Contestant(OURS, "races.releases.all_pairs", options, "one order", "divergence"),
            Contestant(
                "chunked NumPy", "races.releases.chunked_numpy", options, "scaled", "divergence", 1 / 50
            ),
        ]
        targets = [Target(OURS, ["chunked NumPy"], 1 / 5), small]
        if shared:
            contestants += [
                Contestant("best order", "races.releases.all_pairs", options | {"every_order": True}),
                Contestant("one product", "races.releases.one_product", {"precision": "float64"}, "float64"),
            ]
            targets.append(Target(OURS, ["one product"], 3))
        title = f"All pairs of 10,000 posteriors, {'shared' if shared else 'own'} deviations"
        yield Race(title, contestants, targets, tolerance=1e-9)


def account(_: Options) -> Iterator[Race]:
    contestants = [
        Contestant(team, "races.releases.account", {"ours": team == OURS}, computes="epsilon")
        for team in (OURS, "dp-accounting's PLD")
    ]
    yield Race("A Gaussian query", contestants, [Target(OURS, ["dp-accounting's PLD"], 1 / 100)], 1e-5)


RACES: dict[str, Callable[[Options], Iterator[Race]]] = {
    race.__name__.replace("_", "-"): race
    for race in (
        *(vit, vit_mixed, methods, convnext, command, starts, memory),
        *(training, noise, release, pairs, account),
    )
}
