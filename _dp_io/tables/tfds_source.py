"""The rows of a prepared tensorflow-datasets split, such as `tfds:glue/sst2:validation`."""

import os
from typing import Any

from _dp_io import extras

PREFIX = "tfds:"


def rows(address: str) -> list[dict[str, Any]]:
    """Reads the set from `TFDS_DATA_DIR`, without TensorFlow. Classes get their names; -1 means none."""
    name, _, split = address.removeprefix(PREFIX).rpartition(":")
    if not name or not split:
        raise ValueError(f"{address} should name a set and a split, as in {PREFIX}glue/sst2:validation")
    tfds, read_only_builder = (
        extras.load(module, extra="tfds", needed_for=f"reading {address}")
        for module in ("tensorflow_datasets", "tensorflow_datasets.core.read_only_builder")
    )
    try:
        builder = read_only_builder.builder_from_files(name, data_dir=os.environ.get("TFDS_DATA_DIR"))
        source = builder.as_data_source(split)
    except Exception as error:  # its errors share no base class
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"{address} is not prepared in the array_record format: {cause}") from error

    def cell(column: str, value: Any) -> Any:
        if isinstance(feature := builder.info.features[column], tfds.features.ClassLabel):
            return feature.int2str(value) if value >= 0 else None
        return value

    return [{column: cell(column, value) for column, value in row.items()} for row in source]
