"""The pytest plugin. Each module is one concern, registered here.

PYTEST_DONT_REWRITE: some commands import this package before pytest starts; it would warn of that.
"""

pytest_plugins = [
    "harness.plugin.options",
    "harness.plugin.collection",
    "harness.plugin.selection",
    "harness.plugin.preparation",
    "harness.plugin.fixtures",
    "harness.plugin.references",
    "harness.plugin.accuracy",
    "harness.plugin.outcomes",
    "harness.plugin.recording",
    "harness.plugin.workers",
]
