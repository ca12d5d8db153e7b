"""The published methods (Tent, EATA, SAR, DeYO and COME), with and without privacy."""
