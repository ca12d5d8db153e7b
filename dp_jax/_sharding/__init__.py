"""Running on several devices and processes."""
