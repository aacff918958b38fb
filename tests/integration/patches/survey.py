"""A script to rehearse. It imports every installed module that the child waits for, and prints what was not patched."""

import importlib
import json
import sys
from types import ModuleType

from _windtunnel.child import imports
from _windtunnel.child.patches import registry

before = {}


def attributes():
    modules = [module for name, module in sys.modules.items() if name.partition(".")[0] == "torch"]
    classes = [value for module in modules for value in vars(module).values() if issubclass(type(value), type)]
    return {(id(owner), name): (owner, value) for owner in modules + classes for name, value in vars(owner).items()}


def replaced_behind_the_registry():
    known = {(id(patch.owner), patch.name) for patch in registry.applied}
    for key, (owner, value) in attributes().items():
        is_replaced = key in before and before[key][1] is not value
        if is_replaced and key not in known and callable(value) and not isinstance(value, ModuleType):
            yield f"{owner.__name__}.{key[1]}"


imports._waiting["torch"].insert(0, lambda _: before.update(attributes()))
torch = importlib.import_module("torch")
unregistered = list(replaced_behind_the_registry())

imported = []
for name in list(imports._waiting):
    try:
        imported.append(importlib.import_module(name).__name__)
    except ImportError as error:  # Where only the module is gone, `missing_targets` says so.
        print(name, error, file=sys.stderr)
torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device="cuda"))
print("SURVEY", json.dumps({"missing": imports.missing_targets(), "unregistered": unregistered, "imported": imported}))
