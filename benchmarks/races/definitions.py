"""Who races whom, and for which target."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from races import inputs, timing
from races.timing import Contestant

OURS, TENT, NOT_PRIVATE, PRODUCTS = "dp-jax", "dp-jax, private Tent", "JAX, not private", "matrix products"
ENCODERS = {"MiniLM": "sentence-transformers/all-MiniLM-L6-v2", "BERT-base": "google-bert/bert-base-uncased"}
GB = 1e9

_ONNX_MINILM = "Xenova/all-MiniLM-L6-v2"
_EXPORT = ("torch", "transformers", "onnxscript")
_NEEDS = {
    PRODUCTS: ("torch",),
    "PyTorch": ("torch", "transformers"),
    "Opacus": ("torch", "transformers", "opacus"),
    "transformers": ("torch", "transformers"),
    "sentence-transformers": ("sentence_transformers",),
    "ONNX Runtime": ("torch", "transformers", "onnxruntime"),
}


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
    peer_microbatches: Sequence[int]
    glue: Path | None
    scratch: Path


def _prepare(builder: str, **options: Any) -> None:
    timing.measure([Contestant("", builder, options)], rounds=0, tolerance=0)


def random_vit(scratch: Path, blocks: int) -> str:
    _prepare("races.adaptation.write_vit", folder=(folder := str(scratch / "vit")), blocks=blocks)
    return folder


def _peer(
    team: str, builder: str, options: dict[str, Any], setting: str = "", computes: str | None = None
) -> Contestant:
    return Contestant(team, f"races.peers.{builder}", options, setting, computes, needs=_NEEDS[team])


def _adaptation(title: str, model: str, precision: str, options: Options, *targets: Target) -> Race:
    """Our private Tent is there to check Opacus against. In bfloat16 they agree only roughly."""
    shared = {"model": model, "batch": options.batch, "precision": precision}
    contestants = [
        Contestant(OURS, "races.adaptation.default", shared, "the default"),
        Contestant(TENT, "races.adaptation.method", shared | {"private": True}, computes="private update"),
        Contestant(PRODUCTS, "races.adaptation.products", {"precision": precision}, "JAX"),
        _peer(PRODUCTS, "shared.products", {"precision": precision}, "PyTorch"),
    ]
    for size in options.peer_microbatches:
        peer, setting = shared | {"microbatch": size}, f"microbatch {size}"
        contestants += [
            _peer("Opacus", "adaptation.tent", peer | {"private": True}, setting, "private update"),
            _peer("PyTorch", "adaptation.tent", peer | {"private": False}, f"not private, {setting}"),
        ]
    tolerance = 2e-3 if precision == "float32" else 0.25
    return Race(f"Adaptation, {title}, batch {options.batch}, {precision}", contestants, targets, tolerance)


def _vit(precision: str, options: Options) -> Race:
    quicker = "dp-jax, approximate gradients"
    targets = [Target(team, ["PyTorch"], 0.7) for team in (OURS, quicker)]
    race = _adaptation("ViT", options.vit, precision, options, *targets, Target(OURS, [], 2.5 * GB, "memory"))
    default, *others = race.contestants
    approximate = default._replace(team=quicker, options={**default.options, "approximate": True})
    return race._replace(contestants=[default, approximate, *others])


def vit(options: Options) -> Iterator[Race]:
    yield _vit("float32", options)


def vit_mixed(options: Options) -> Iterator[Race]:
    yield _vit("bfloat16", options)


def vit_graph(options: Options) -> Iterator[Race]:
    shared = {"model": options.vit, "batch": options.batch, "precision": "float32"}
    contestants = [
        Contestant("our module", "races.adaptation.default", shared),
        Contestant("its graph", "races.adaptation.default", shared | {"as_graph": True}, needs=_EXPORT),
    ]
    yield Race(
        f"The default, ViT, batch {options.batch}",
        contestants,
        [Target("its graph", ["our module"], 1.15)],
    )


def _convolutional(name: str, options: Options) -> Iterator[Race]:
    folder = str(options.scratch / name)
    writer = Contestant(
        "", "races.peers.adaptation.write_model", {"name": name, "folder": folder}, needs=_EXPORT
    )
    if writer.missing:
        yield Race(f"Adaptation, {name}", [writer._replace(team=OURS)])
        return
    _prepare(writer.builder, **writer.options)
    yield _adaptation(
        name, folder, "float32", options, Target(OURS, ["Opacus"], 1), Target(OURS, ["PyTorch"], 1.1)
    )


def convnext(options: Options) -> Iterator[Race]:
    return _convolutional("ConvNeXt-T", options)


def resnet(options: Options) -> Iterator[Race]:
    return _convolutional("ResNet-50", options)


def mobilenet(options: Options) -> Iterator[Race]:
    return _convolutional("MobileNetV2", options)


def methods(options: Options) -> Iterator[Race]:
    for name in ("tent", "eata", "sar", "deyo", "come"):
        shared = {"model": options.vit, "batch": options.batch, "precision": "float32"}
        ours = shared | {"name": name}
        plain = "plain update" if name == "tent" else None
        contestants = [
            Contestant("private", "races.adaptation.method", ours | {"private": True}),
            Contestant("original", "races.adaptation.method", ours | {"private": False}, computes=plain),
        ]
        if plain:
            peer = shared | {"private": False, "microbatch": options.peer_microbatches[0]}
            contestants.append(_peer("PyTorch", "adaptation.tent", peer, computes=plain))
        title = f"{name}, ViT, batch {options.batch}, float32"
        yield Race(title, contestants, [Target("private", ["original"], 1.03)])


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


def _training(
    model: str, microbatches: Sequence[int | None], peers: Sequence[Contestant], *targets: Target
) -> Race:
    contestants = [
        Contestant(team, f"races.training_steps.{builder}", {"microbatch": size}, _microbatch(size), computes)
        for team, builder, computes in ((OURS, "ours", "update"), (NOT_PRIVATE, "not_private", None))
        for size in microbatches
    ]
    contestants = [each._replace(options={**each.options, "model": model}) for each in (*contestants, *peers)]
    return Race(f"A training step, {model}, batch {inputs.TRAINING_BATCH[model]}", contestants, targets)


def _microbatch(size: int | None) -> str:
    return f"microbatch {size}" if size else "whole batch"


def training(_: Options) -> Iterator[Race]:
    hooks = _peer("Opacus", "training.training", {"ghost": False}, "hooks", "update")
    ghost = _peer("Opacus", "training.training", {"ghost": True}, "ghost clipping", "update")
    peers = [
        hooks,
        ghost,
        Contestant("optax.contrib", "races.training_steps.optax_contrib", computes="update"),
    ]
    for size in (32, 4):
        builder, options = "races.training_steps.jax_privacy", {"microbatch": size}
        peers.append(
            Contestant("jax-privacy", builder, options, _microbatch(size), "update", needs=["jax_privacy"])
        )
    fastest = Target(OURS, ["jax-privacy", "optax.contrib", "Opacus"], 1.0)
    yield _training("MLP", [None], peers, fastest)
    yield _training("transformer", [None, 32, 16], peers, fastest, Target(OURS, [NOT_PRIVATE], 1.25))
    yield _training("ResNeXt", [None, 8], [hooks, ghost], Target(OURS, ["Opacus"], 1.0))


def lora(_: Options) -> Iterator[Race]:
    yield _training("LoRA", [None, 4], [], Target(OURS, [NOT_PRIVATE], 1.1))


def noise(_: Options) -> Iterator[Race]:
    contestants = [
        Contestant(team, "races.training_steps.noise", {"size": 10**7, "secure": team == OURS})
        for team in (OURS, "jax.random.normal")
    ]
    yield Race("Noise for 10 million parameters", contestants, [Target(OURS, ["jax.random.normal"], 3)])


def release(options: Options) -> Iterator[Race]:
    for (name, encoder), rows in zip(ENCODERS.items(), (4000, 1500), strict=True):
        place = _release_model(options, name)
        contestants = [Contestant(OURS, "races.releases.release", place | {"rows": rows}, computes="states")]
        for size in (32, 128):
            peer, setting = (
                {"encoder": encoder, "glue": place["glue"], "rows": rows, "batch": size},
                f"batch {size}",
            )
            contestants.append(_peer("transformers", "encoders.encode", peer, setting, "states"))
            if name == "MiniLM":
                contestants += [
                    _peer(
                        "sentence-transformers", "encoders.sentence_transformers", peer, setting, "embedding"
                    ),
                    _peer(
                        "ONNX Runtime",
                        "encoders.onnx_runtime",
                        peer | {"encoder": _ONNX_MINILM},
                        setting,
                        "embedding",
                    ),
                ]
        targets = [
            Target(OURS, ["transformers"], 1),
            Target(OURS, ["sentence-transformers", "ONNX Runtime"], 1),
        ]
        yield Race(f"Releasing {rows:,} SST-2 rows, {name}", contestants, targets)


def train(options: Options) -> Iterator[Race]:
    place = _release_model(options, "MiniLM") | {"rows": 4000}
    own = {"encoder": ENCODERS["MiniLM"], "glue": place["glue"], "rows": place["rows"]}
    contestants = [
        Contestant("nvdp train", "races.releases.train", own),
        Contestant("encoding", "races.releases.encode_once", place),
    ]
    yield Race(
        "Training on 4,000 SST-2 rows, frozen MiniLM", contestants, [Target("nvdp train", ["encoding"], 1.5)]
    )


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
        *(vit, vit_mixed, vit_graph, methods, convnext, resnet, mobilenet, command, starts, memory),
        *(training, lora, noise, release, train, pairs, account),
    )
}
