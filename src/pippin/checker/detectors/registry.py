"""The three things that a detector can look at."""

from pippin.checker.graph import Graph
from pippin.checker.rules import Detectors
from pippin.package.program import Model
from pippin.package.proto import Message

in_file = Detectors[Message]()
in_model = Detectors[Model]()
in_function = Detectors[Graph]()
