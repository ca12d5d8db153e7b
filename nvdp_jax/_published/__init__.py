"""The papers' own NVDP model, which has no certificate."""
