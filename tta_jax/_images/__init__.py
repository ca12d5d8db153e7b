"""Finding image files, and decoding them into batches."""
