"""Speech encoders, and reading audio clips."""
