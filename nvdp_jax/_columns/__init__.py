"""What a table's columns mean: inputs, labels and ids."""
