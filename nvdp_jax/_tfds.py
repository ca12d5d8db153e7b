"""The rows of a prepared tensorflow-datasets split, such as `tfds:glue/sst2:validation`."""

import os
from typing import Any

PREFIX = "tfds:"


def rows(address: str) -> list[dict[str, Any]]:
    """Reads the set from `TFDS_DATA_DIR`, without TensorFlow. Classes get their names; -1 means none."""
    name, _, split = address.removeprefix(PREFIX).rpartition(":")
    if not name or not split:
        raise ValueError(f"{address} should name a set and a split, as in {PREFIX}glue/sst2:validation")
    try:
        import tensorflow_datasets as tfds
        from tensorflow_datasets.core import read_only_builder
    except ImportError as error:
        raise ValueError(f"reading {address} needs the `tfds` extra: pip install 'dp-jax[tfds]'") from error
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
