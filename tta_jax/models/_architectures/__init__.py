"""Each classifier's network in NAME.py, and how its checkpoints are read in NAME_checkpoint.py."""
