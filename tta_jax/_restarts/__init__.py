"""What a run keeps on disk, so that it can carry on after a kill or a restart."""
