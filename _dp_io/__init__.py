"""Terminal output and files for the commands. Private; imports neither JAX nor our other packages."""
