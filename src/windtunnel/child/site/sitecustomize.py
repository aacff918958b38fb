"""The only way into the child. It loads this source tree by path as `_windtunnel`, without our dependencies.

Each Python process of a command imports it from `SCRATCH/site`, where a link to it lies, and which is on PYTHONPATH.
Run as `python sitecustomize.py MODULE ARGUMENTS`, it calls `main` in that module of `child` instead.
"""

import importlib
import os
import sys


def _load(module):  # type: ignore[no-untyped-def]  # Any Python, however old, must get through this file.
    from importlib.machinery import ModuleSpec
    from importlib.util import module_from_spec

    package = module_from_spec(ModuleSpec("_windtunnel", None, is_package=True))
    package.__path__.append(os.path.dirname(os.path.dirname(os.path.dirname(os.path.realpath(__file__)))))
    sys.modules.setdefault("_windtunnel", package)
    return importlib.import_module("_windtunnel.child." + module)


def _attach():  # type: ignore[no-untyped-def]
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    if sys.hexversion >= 0x030A0000:
        _load("bootstrap").attach(os.path.dirname(here))  # type: ignore[no-untyped-call]
    # This module hides the user's own of the same name.
    ours = sys.modules.pop("sitecustomize")
    try:
        importlib.import_module("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


if __name__ == "__main__":
    _load(sys.argv[1]).main(*sys.argv[2:])  # type: ignore[no-untyped-call]
else:
    _attach()  # type: ignore[no-untyped-call]
