"""A classifier that runs its own graph, and the parts of that graph that can be adapted."""
