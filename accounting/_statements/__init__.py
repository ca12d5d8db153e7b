"""What a stored guarantee means: chains of runs, and the statement for a privacy officer."""
