"""Language identification from released speech, on Debian's telephone prompts. It resumes.

The prompts come with `asterisk-core-sounds-{en,es,fr,it,ru}-wav`. Each language has one speaker, so a model
can pass by knowing the voice. English and Spanish share theirs, which makes that pair the fair test.
"""

import functools
import re
import zlib
from pathlib import Path
from typing import Annotated, Any

import typer

import nvdp_jax
from _dp_io import cli

from harness import choices, nvdp_runs, result_cache, tables
from sources import glue

DEBIAN_FOLDER = Path("/usr/share/asterisk/sounds")
NOT_SPEECH = re.compile(r"silence/|beep|2tone|tt-monkeys$|confbridge-(join|leave)$")
PAIR = ("en", "es")

app = cli.new_app(__doc__)


def prompts(folder: Path, limit: int | None) -> tuple[glue.Rows, glue.Rows]:
    """Training and scored rows. A prompt's name puts it on the same side in every language."""
    sides: tuple[list[Any], list[Any]] = ([], [])
    for voice in sorted(path for path in folder.iterdir() if path.is_dir() and not path.is_symlink()):
        names = {path.relative_to(voice).with_suffix("").as_posix(): path for path in voice.rglob("*.wav")}
        spoken = sorted(
            (zlib.crc32(name.encode()), path) for name, path in names.items() if not NOT_SPEECH.search(name)
        )
        for draw, path in spoken[:limit]:
            sides[draw % 4 == 0].append({"audio": path, "label": voice.name.partition("_")[0]})
    return sides


@app.command()
def main(
    folder: Annotated[Path, typer.Argument(help="A folder of WAV files for each language.")] = DEBIAN_FOLDER,
    encoder: nvdp_runs.EncoderName = nvdp_runs.WAV2VEC2,
    variant: Annotated[
        list[str] | None, typer.Option(help="certified, non-private, unclipped, clipped.")
    ] = None,
    clips: Annotated[int | None, typer.Option(min=8, help="At most this many for each language.")] = None,
    frames: Annotated[int, typer.Option(min=1, help="Where a clip is cut, in frames of 20 ms.")] = 96,
    fine_tune: Annotated[bool, typer.Option("--fine-tune", help="Train the encoder too.")] = False,
    out: nvdp_runs.Out = nvdp_runs.RUNS,
) -> None:
    load = functools.cache(lambda: nvdp_runs.encoder(encoder, out, max_tokens=frames))
    # The papers' limits for speech are not known, so these are SST-2's.
    published = nvdp_runs.published_variants(*glue.TASKS["SST-2"].clipping)
    variants = {"certified": {"release_epsilon": 8.0, "mechanism": "cap", "fine_tune": fine_tune}} | {
        name: options | {"freeze": not fine_tune, "epochs": 3} for name, options in published.items()
    }
    everything = prompts(folder, clips)
    sets = {
        "all languages": everything,
        "English and Spanish": [[r for r in side if r["label"] in PAIR] for side in everything],
    }

    def run(rows: Any, options: dict[str, Any]) -> dict[str, Any]:
        model = nvdp_jax.train(rows[0], encoder=load(), **options)
        return nvdp_runs.evaluation(model, rows[1], draws=nvdp_runs.DRAWS if model.privacy.private else 5)

    table: dict[str, dict[str, tables.Summary]] = {}
    for name in choices.chosen(variant, [*variants], [*variants][:4]):
        for column, rows in sets.items():
            key = ("languages", encoder, [*map(len, rows)], frames, variants[name])
            result = result_cache.remembered(out, key, functools.partial(run, rows, variants[name]))
            table.setdefault(name, {})[column] = nvdp_runs.percent(result, "macro_f1")
            # The papers' model also reads the clean states, which no receiver has.
            table[name][f"{column}: accuracy from the release alone"] = tables.Summary(
                100 * result["receiver_score"]
            )
    title = f"Language identification, from {len(everything[0])} clips, on {len(everything[1])} others"
    tables.publish(title, table, out / "languages.png", unit="macro F1 or accuracy, %", baseline=0)


if __name__ == "__main__":
    cli.run(app)
