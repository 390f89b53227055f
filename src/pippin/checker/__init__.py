"""Find known Core ML faults in any package, without a Mac and without reading its weights."""

from pippin.checker.eligibility import Eligibility
from pippin.checker.findings import Finding
from pippin.checker.report import (
    Report,
    check,
    check_model,
    check_report,
    checked,
    neural_engine,
    state_avoids_neural_engine,
)
from pippin.checker.traffic import Traffic, all_traffic, traffic
from pippin.checker.units import faults_of_units, recommended_units

__all__ = [
    "Eligibility",
    "Finding",
    "Report",
    "Traffic",
    "all_traffic",
    "check",
    "check_model",
    "check_report",
    "checked",
    "faults_of_units",
    "neural_engine",
    "recommended_units",
    "state_avoids_neural_engine",
    "traffic",
]
