"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer


def option(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text)


Data = Annotated[
    str,
    typer.Argument(
        metavar="DATA", help="A CSV, TSV, JSON Lines, Parquet, Arrow, Excel or .npy file, or tfds:NAME:SPLIT."
    ),
]
ReleaseFile = Annotated[Path, typer.Argument(metavar="FILE", help="A file that `nvdp release` wrote.")]
ModelFolder = Annotated[Path, option("The folder that `nvdp train` wrote.", "--model")]
PredictionsFile = Annotated[Path, option("A new CSV file: row, prediction and, for classes, confidence.")]

TextColumns = Annotated[
    list[str] | None, option("The column of texts. Give it twice for pairs.", "--text-column")
]
AudioColumn = Annotated[str | None, option("The column of clips' paths, relative to DATA's folder.")]
VectorColumn = Annotated[str | None, option("The column of vectors, for a model without an encoder.")]
LabelColumn = Annotated[
    list[str] | None,
    option("The column of classes or scores. Repeat it for several tasks.", "--label-column"),
]
Quoting = Annotated[
    str | None,
    option("How the table quotes cells: standard, backslash or none. By default its header decides."),
]
TaskName = Annotated[str | None, option("classification or regression; by default, told from the labels.")]

EncoderName = Annotated[
    str | None,
    option("A text encoder's or Wav2Vec2 checkpoint's folder or Hugging Face id. None for vectors."),
]
Delta = Annotated[float, option("For all but response and the cap, whose delta is 0.")]
Dim = Annotated[int | None, option("The length of a released vector: 8 or more by default.")]
Slots = Annotated[int | None, option("Vectors for each row: 1, or 2 for nvib.")]
MaxTokens = Annotated[int | None, option("Where a row is cut; for audio, in frames of 20 ms.")]
FineTune = Annotated[bool, option("Train a BERT, RoBERTa or Wav2Vec2 encoder too.", "--fine-tune")]
Epochs = Annotated[int | None, option("Passes over DATA.")]
LearningRate = Annotated[float | None, option("For fine-tuning, paper and vib.")]

NoPrivacy = Annotated[bool, option("Add no noise. There is no guarantee.", "--no-privacy")]
InsecureSeed = Annotated[int | None, option("Make the run repeatable. There is no guarantee.")]
