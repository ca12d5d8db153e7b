"""Trained attackers try to recover a sentence's words, or a clip's speaker, from what is shared. It resumes.

An attacker knows the model, and trains on releases of rows whose secrets it knows. What it finds is a lower
bound on the leak: a better attacker may find more, but none can pass a certificate's odds.
"""

import collections
import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import typer

import nvdp_jax
from _dp_io import cli, messages
from _dp_io.tables import reading
from nvdp_jax._columns import input_columns

from harness import choices, nvdp_runs, result_cache, tables
from sources import glue

CLEAN = "clean embeddings"
_COMMON_WORDS, _VOCABULARY, _GUESSES = 50, 1000, 10
_LEARNED_DRAWS, _ATTACK_DRAWS = 4, 5
_RATE = optax.linear_schedule(0.0, 3e-3, 300)  # slow at first, since a weak signal is soon overfitted

View = tuple[np.ndarray, np.ndarray]  # vectors [N, K, d], and which of them are present [N, K]

app = cli.new_app(__doc__)


class Attacker(nn.Module):
    """Each slot votes for every secret, and a row takes its strongest vote."""

    secrets: int

    @nn.compact
    def __call__(self, vectors: jax.Array, present: jax.Array) -> jax.Array:
        hidden = nn.gelu(nn.Dense(256)(vectors))
        votes = nn.Dense(self.secrets, kernel_init=nn.initializers.zeros)(
            hidden
        )  # it starts as a blind guess
        return jax.nn.logsumexp(jnp.where(present[..., None], votes, -1e9), axis=1)


def train_attacker(views: Sequence[View], secrets: np.ndarray, steps: int) -> Callable[[View], np.ndarray]:
    """From several views of N rows, and their bool[N, S] secrets. A fifth of the rows choose its step."""
    view = views[0]
    attacker, optimiser, random = Attacker(secrets.shape[1]), optax.adamw(_RATE), np.random.default_rng(0)
    seen = view[0][view[1]]
    centre, scale = seen.mean(axis=0), seen.std(axis=0).mean()
    held, rows = np.split(random.permutation(len(secrets)), [len(secrets) // 5])
    prior = np.log(secrets.mean(axis=0) + 1e-4)

    @jax.jit
    def guess(params: Any, vectors: jax.Array, present: jax.Array) -> Any:
        return prior + attacker.apply(params, (vectors - centre) / scale, present)

    @jax.jit
    def loss(params: Any, vectors: jax.Array, present: jax.Array, truth: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy(guess(params, vectors, present), truth.astype(float)).mean()

    @jax.jit
    def step(params: Any, state: Any, *batch: np.ndarray) -> Any:
        updates, state = optimiser.update(jax.grad(loss)(params, *batch), state, params)
        return optax.apply_updates(params, updates), state

    data, params = (
        [(*view, secrets) for view in views],
        attacker.init(jax.random.key(0), view[0][:1], view[1][:1]),
    )
    state, best, least = optimiser.init(params), params, math.inf
    for batches in messages.progress(random.choice(rows, (steps // 50, 50, 32)), "Training the attacker"):
        for index, batch in enumerate(batches):
            params, state = step(params, state, *(field[batch] for field in data[index % len(data)]))
        if (error := np.mean([loss(params, *(field[held] for field in one)) for one in data])) < least:
            best, least = params, error
    return lambda view: np.asarray(jax.nn.log_softmax(guess(best, *view)))


def share(model: nvdp_jax.Model, rows: glue.Rows, clean: bool) -> View:
    """The encoder's states themselves, or a release."""
    if not clean:
        z, log_pi = model.release(rows, no_privacy=not model.privacy.private).sample
        if log_pi is None:
            return np.asarray(z), np.ones(z.shape[:2], bool)
        return np.dstack([z, np.maximum(log_pi, -20) / 4]), np.isfinite(log_pi)
    encoder = model._encoder
    items = input_columns.prepare(reading.read(rows), encoder, model._columns)
    states = np.zeros((len(rows), encoder.max_tokens, encoder.width), np.float32)
    for batch in encoder.encode(items, model._layers):
        states[batch.rows, : batch.mask.shape[1]] = batch.states[: len(batch.rows)]
    return states, np.arange(encoder.max_tokens) < np.array([[item.length if item else 0] for item in items])


def attacked(
    model: nvdp_jax.Model, known: glue.Rows, secrets: np.ndarray, scored: glue.Rows, clean: bool, steps: int
) -> list[np.ndarray]:
    """The guesses for each release of `scored`, by an attacker that has released `known` several times."""
    attack = train_attacker(
        [share(model, known, clean) for _ in range(1 if clean else _LEARNED_DRAWS)], secrets, steps
    )
    return [attack(share(model, scored, clean)) for _ in range(1 if clean else _ATTACK_DRAWS)]


def owners(published: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The options of `train` for each thing shared."""
    variants = {name: published[name] | {"freeze": True, "epochs": 3} for name in ("unclipped", "clipped")}
    certified = {
        f"{name}, eps {epsilon:g}": {"mechanism": name, "release_epsilon": epsilon}
        for name in ("cap", "response")
        for epsilon in (8.0, 1.0)
    }
    return (
        {CLEAN: {"no_privacy": True}}
        | {f"paper, {name}": options for name, options in variants.items()}
        | certified
    )


def publish(
    title: str, names: Sequence[str], run: Callable[[str], dict[str, list[float]]], key: object, plot: Path
) -> None:
    table = {
        name: result_cache.remembered(plot.parent, (key, name), functools.partial(run, name))
        for name in names
    }
    tables.publish(title, table, plot, unit="%", baseline=0)


def odds(model: nvdp_jax.Model, choices: int) -> dict[str, list[float]]:
    """The best accuracy that pure epsilon-local DP allows, among equally likely choices."""
    privacy = model.privacy
    return (
        {"the certificate allows": [100 / (1 + (choices - 1) * math.exp(-privacy.epsilon))]}
        if privacy.private
        else {}
    )


Length = Annotated[int, typer.Option("--max-tokens", min=1, help="Where a row is cut; for audio, in frames.")]
Only = Annotated[list[str] | None, typer.Option("--only", help="A row of the table; or all.")]


@app.command()
def words(
    source: glue.Source,
    encoder: nvdp_runs.EncoderName = nvdp_runs.MINILM,
    only: Only = None,
    length: Length = 48,
    limit: glue.Limit = None,
    out: nvdp_runs.Out = nvdp_runs.RUNS,
) -> None:
    """Recover the words of SST-2's sentences. The owner and the attacker each train on half the rows."""
    split, options = (
        glue.load(source, "SST-2", limit=limit),
        owners(nvdp_runs.published_variants(*glue.TASKS["SST-2"].clipping)),
    )
    for epsilon in (8.0, 1.0):
        options[f"task-agnostic cap, eps {epsilon:g}"] = {"task_agnostic": True, "release_epsilon": epsilon}
    own, known = split.training[: len(split.training) // 2], split.training[len(split.training) // 2 :]
    counts = collections.Counter(word for row in known for word in dict.fromkeys(row["sentence"].split()))
    vocabulary = [word for word, _ in counts.most_common(_COMMON_WORDS + _VOCABULARY)][_COMMON_WORDS:]
    learned, truth = (
        np.array([np.isin(vocabulary, row["sentence"].split()) for row in rows])
        for rows in (known, split.scored)
    )
    load = functools.cache(lambda: nvdp_runs.encoder(encoder, out, max_tokens=length))

    def recall(guesses: np.ndarray) -> float:
        top = np.argsort(-guesses, axis=1)[:, :_GUESSES]
        return float(100 * np.take_along_axis(truth, top, axis=1).sum() / truth.sum())

    def which_of_two(guesses: np.ndarray) -> float:
        """Given a row with a word and one without, how often the attacker tells which has it."""
        pairs = [
            (found[has, None], found[~has])
            for found, has in zip(guesses.T, truth.T, strict=True)
            if has.any()
        ]
        return float(
            100 * np.mean([np.mean(1 + np.sign(with_it - without)) / 2 for with_it, without in pairs])
        )

    def run(name: str) -> dict[str, list[float]]:
        model = nvdp_jax.train(own, encoder=load(), **options[name])
        head = nvdp_jax.fit(model.release(own), own) if model.label_column is None else None
        guesses = attacked(model, known, learned, split.scored, name == CLEAN, steps=1000)
        # That share is the area under a test's ROC curve, which a certificate bounds as it does accuracy.
        return {
            "sentiment": [100 * model.evaluate(split.scored, receiver=head, draws=5).receiver_score],
            f"words in {_GUESSES} guesses": [*map(recall, guesses)],
            "which of two has a word": [*map(which_of_two, guesses)],
        } | odds(model, 2)

    blind = recall(np.broadcast_to(learned.mean(axis=0), truth.shape))
    title = f"Recovering words (guessing the commonest finds {blind:.1f}%)"
    publish(
        title,
        choices.chosen(only, [*options]),
        run,
        ("words", encoder, length, split.name),
        out / "words.png",
    )


@app.command()
def speakers(
    manifest: Annotated[
        Path, typer.Argument(help="A table of spoken digits: path, digit, speaker and split.")
    ],
    encoder: nvdp_runs.EncoderName = nvdp_runs.WAV2VEC2,
    only: Only = None,
    length: Length = 48,
    out: nvdp_runs.Out = nvdp_runs.RUNS,
) -> None:
    """Name the speaker of a clip that was shared for its digit."""
    table = reading.read(manifest)
    rows = [{**row, "path": table.folder / row["path"]} for row in table.rows]
    known, scored = ([row for row in rows if row["split"] == split] for split in ("train", "test"))
    names = sorted({row["speaker"] for row in rows})
    learned, truth = (
        np.array([[row["speaker"] == name for name in names] for row in side]) for side in (known, scored)
    )
    options = owners(nvdp_runs.published_variants(*glue.TASKS["SST-2"].clipping))
    load = functools.cache(lambda: nvdp_runs.encoder(encoder, out, max_tokens=length))

    def run(name: str) -> dict[str, list[float]]:
        model = nvdp_jax.train(known, encoder=load(), label_column="digit", **options[name])
        guesses = attacked(model, known, learned, scored, name == CLEAN, steps=400)
        return {
            "digit": [100 * model.evaluate(scored, draws=5).receiver_score],
            "speaker": [float(100 * np.mean(found.argmax(1) == truth.argmax(1))) for found in guesses],
        } | odds(model, len(names))

    title = f"Naming one of {len(names)} speakers"
    publish(
        title,
        choices.chosen(only, [*options]),
        run,
        ("speakers", encoder, length, len(rows)),
        out / "speakers.png",
    )


if __name__ == "__main__":
    cli.run(app)
