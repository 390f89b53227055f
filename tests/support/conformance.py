"""Reads the archive of programs and expected values recorded from Apple's MIL op tests."""

import io
import json
import zipfile
from functools import cache

import numpy as np

from tests.support.shared import shared


class Case:
    """One program with its predictions. The fields of its index entry are attributes."""

    def __init__(self, archive, entry):
        vars(self).update(entry)
        self._archive = archive

    def __repr__(self):
        return self.id

    def materialise(self, folder):
        """Writes the case as a package, and returns its path."""
        package = folder / f"{self.id}.mlpackage"
        data = package / "Data" / "com.apple.CoreML"
        (data / "weights").mkdir(parents=True, exist_ok=True)
        (data / "model.mlmodel").write_bytes(self._read("model.bin"))
        if self.weights:
            (data / "weights" / "weight.bin").write_bytes(self._read("weight.bin"))
        items = {
            f"00000000-0000-4000-8000-00000000000{number}": {
                "author": data.name,
                "description": name,
                "name": name,
                "path": f"{data.name}/{name}",
            }
            for number, name in enumerate(["model.mlmodel", "weights"])
        }
        manifest = {
            "fileFormatVersion": "1.0.0",
            "itemInfoEntries": items,
            "rootModelIdentifier": min(items),
        }
        (package / "Manifest.json").write_text(json.dumps(manifest))
        return package

    def predictions(self):
        """Pairs of inputs and expected outputs, to be run in order on one state."""
        return [
            (self._arrays(step["inputs"]), self._arrays(step["expected"])) for step in self.steps
        ]

    def _arrays(self, members):
        return {name: np.load(io.BytesIO(self._read(member))) for name, member in members.items()}

    def _read(self, member):
        return self._archive.read(f"{self.id}/{member}")


@cache
def conformance_cases():
    archive = zipfile.ZipFile(io.BytesIO(shared("conformance", "mil-ops.zip").read_bytes()))
    return [Case(archive, entry) for entry in json.loads(archive.read("index.json"))["cases"]]
