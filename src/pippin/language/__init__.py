"""Unmodified transformers language models as stateful packages, in the layout that an app needs."""

from pippin.language.verification import Agreement, overflowing_calls, verify
from pippin.layouts.build import build
from pippin.recipes.source import Source, is_language_model

__all__ = ["Agreement", "Source", "build", "is_language_model", "overflowing_calls", "verify"]
