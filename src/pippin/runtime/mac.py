"""Whether this machine's Core ML can run a package."""

import os
import sys
from importlib import import_module

from pippin.package.program import Model


def is_mac() -> bool:
    return sys.platform == "darwin"


def chosen_backend() -> str:
    return os.environ.get("PIPPIN_BACKEND", "auto")


def why_not_coreml(package: Model) -> str | None:
    if not is_mac():
        return "Core ML runs only on a Mac"
    from pippin.apple import coremltools  # Importing it takes seconds.

    try:
        binding = import_module("coremltools.libcoremlpython")
    except ImportError:
        return "the coremltools installed for this Python lacks its compiled binding to Core ML"
    # `platform.mac_ver` says 10.16 in a Python that was built for an older system.
    if (running := coremltools.utils._macos_version()[0]) < package.target.macos:
        return f"the package needs macOS {package.target.macos}, and this is macOS {running}"
    if package.target > binding._MLModelProxy.maximum_supported_specification_version():
        return f"the installed coremltools is too old for {package.target}"
    return None
