"""A reader for each kind of image file. `../file_types.py` says which suffix has which reader."""
