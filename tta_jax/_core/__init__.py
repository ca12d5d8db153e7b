"""The adaptation step that every method shares."""
