"""Files, stored formats, checks and the command line. Private; imports neither JAX nor our other packages."""
