"""What the verdict at the end of an adaptation may spend, in privacy and in time."""

import math

SHARE = 0.1  # of mu squared

_FOR_SAMPLING = 1000  # records, at which sampling error in the evidence is about 1.5 points
_FOR_NOISE = (
    300  # records for each unit of noise multiplier, at which a class's share has 0.6 points of noise
)


def records_needed(noise_multiplier: float) -> int:
    """How many records to read, for a verdict whose own sum has this noise multiplier."""
    return math.ceil(math.hypot(_FOR_SAMPLING, _FOR_NOISE * noise_multiplier))
