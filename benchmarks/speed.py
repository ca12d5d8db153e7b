"""Our speed beside our peers', interleaved in one run on the same weights and inputs. It resumes."""

import functools
import tempfile
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from _dp_io import cli, files

from harness import choices, result_cache
from races import definitions, timing
from races.definitions import Race, Target

app = cli.new_app(__doc__)


def run(race: Race, rounds: int) -> dict[str, Any]:
    present = [contestant for contestant in race.contestants if not contestant.missing]
    measured = timing.measure(present, rounds=rounds * race.timed, tolerance=race.tolerance)
    rows: list[dict[str, Any]] = [
        {
            "team": contestant.team,
            "setting": contestant.setting,
            **found._asdict(),
            "rounds": found.seconds,
            "seconds": float(np.median(found.seconds)) if found.seconds else None,
        }
        for contestant, found in zip(present, measured, strict=True)
    ]
    rates = {
        row["setting"]: row["flops"] / row["seconds"] for row in rows if row["team"] == definitions.PRODUCTS
    }
    for row in rows:
        flops = row.pop("flops")
        row["share_of_product_rate"] = (
            flops / row["seconds"] / max(rates.values()) if flops and rates else None
        )
    teams = {contestant.team for contestant in present}
    judged = [t for t in race.targets if t.team in teams and (teams & {*t.against} or not t.against)]
    return {
        "title": race.title,
        "rows": rows,
        "product_flops_per_second": rates,
        "targets": [verdict(target, rows) for target in judged],
        "not_installed": sorted({name for contestant in race.contestants for name in contestant.missing}),
    }


def verdict(target: Target, rows: list[dict[str, Any]]) -> dict[str, Any]:
    def best(*teams: str) -> float:
        return min((row[target.figure] for row in rows if row["team"] in teams), default=1.0)

    value = best(target.team) / best(*target.against)
    return target._asdict() | {"value": value, "met": value <= target.limit}


def text(race: dict[str, Any]) -> str:
    lines = [
        f"\n{race['title']}\n",
        "| | ms, median (range) | compile, s | peak GB | of the product rate | disagreement |",
        "|---|---|---|---|---|---|",
    ]
    for row in race["rows"]:
        ms = [
            f"{1e3 * x:.5g}"
            for x in row["rounds"] and (row["seconds"], min(row["rounds"]), max(row["rounds"]))
        ]
        cells = [
            ", ".join(filter(None, (row["team"], row["setting"]))),
            "{} ({} to {})".format(*ms) if ms else "",
            f"{row['compile']:.1f}",
            f"{row['memory'] / definitions.GB:.2f}",
            f"{share:.0%}" if (share := row["share_of_product_rate"]) else "",
            f"{row['disagreement']:.1g}" if row["disagreement"] else "",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    lines.append("")
    for library, rate in race["product_flops_per_second"].items():
        lines.append(f"A matrix product in {library} runs at {rate / 1e9:.0f} GFLOP/s.")
    if race["not_installed"]:
        lines.append(f"Left out: whatever needs {', '.join(race['not_installed'])}.")
    for target in race["targets"]:
        against = f" over {', '.join(target['against'])}" if target["against"] else ""
        lines.append(
            f"{'Met' if target['met'] else 'MISSED'}: {target['figure']} of {target['team']}{against} is "
            f"{target['value']:.3g}; the target is at most {target['limit']:.3g}."
        )
    return "\n".join(lines)


@app.command()
def main(
    race: Annotated[list[str] | None, typer.Option(help=f"{', '.join(definitions.RACES)}; or all.")] = None,
    glue: Annotated[Path | None, typer.Option(help="A folder with SST-2/train.tsv.")] = None,
    rounds: Annotated[int, typer.Option(min=1)] = 3,
    vit: Annotated[str, typer.Option(help="A ViT for 224-pixel images.")] = "google/vit-base-patch16-224",
    random_vit: Annotated[
        int | None, typer.Option(min=1, metavar="BLOCKS", help="In its place, ViT-B with random weights.")
    ] = None,
    batch: Annotated[int, typer.Option(min=1, help="Of the adaptation races.")] = 64,
    peer_microbatch: Annotated[
        list[int] | None, typer.Option(min=1, help="PyTorch's on a CPU; 4 by default. Can be repeated.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Keeps finished races, and skips them next time.")] = None,
    as_json: cli.JsonFlag = False,
) -> None:
    names, results = choices.chosen(race, [*definitions.RACES]), []
    if glue is None and {"release", "starts", "train"} & {*names}:
        raise ValueError("the races `release`, `starts` and `train` need --glue")
    with tempfile.TemporaryDirectory() as scratch:
        model = definitions.random_vit(Path(scratch), random_vit) if random_vit else vit
        options = definitions.Options(model, batch, peer_microbatch or [4], glue, Path(scratch))
        for name in names:
            for each in definitions.RACES[name](options):
                key = (each.title, random_vit or vit, peer_microbatch, rounds, timing.device())
                measure = functools.partial(run, each, rounds)
                results.append(result_cache.remembered(out, key, measure) if out else measure())
                if not as_json:
                    print(text(results[-1]), flush=True)
    if as_json:
        print(files.to_json({"device": timing.device()[1], "races": results}))


if __name__ == "__main__":
    cli.run(app)
