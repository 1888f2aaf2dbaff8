"""Fakes on which to test a check, with no engine and no card. Nothing here says how an NPU behaves."""

from harness.testing.host import StandinHost
from harness.testing.server import FakeServer, make_case
from harness.testing.standin.routes import Step

__all__ = ["FakeServer", "StandinHost", "Step", "make_case"]
