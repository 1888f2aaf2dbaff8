"""The parts of `benchmarks.speed_gate`."""
