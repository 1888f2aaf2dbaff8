"""Make modules that stand in for compiled ones."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def provide(name: str, **members: Any) -> ModuleType:
    """Make the module importable with these members, or add them if it exists."""
    module = sys.modules.get(name)
    if module is None:
        module = sys.modules[name] = ModuleType(name)
        module.__spec__ = ModuleSpec(name, None, is_package=True)
        module.__path__ = []
    vars(module).update(members)
    parent, _, child = name.rpartition(".")
    if parent and parent != "vllm_ascend":  # which is real, and imported later
        provide(parent, **{child: module})
    return module
