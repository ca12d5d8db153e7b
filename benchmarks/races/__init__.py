"""The contestants and rules of the speed races."""
