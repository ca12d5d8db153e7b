"""Readers for the image files that Pillow cannot open as they are."""
