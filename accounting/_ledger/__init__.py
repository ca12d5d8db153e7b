"""The file that holds every record's spending to one budget."""
