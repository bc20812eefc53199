"""The default runner: one core's program, run on every device by PJRT."""
