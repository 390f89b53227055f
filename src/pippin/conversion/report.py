"""What `convert` returns."""

import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from pippin.checker import Finding, Traffic, all_traffic, faults_of_units, neural_engine
from pippin.checker.arithmetic import arithmetic
from pippin.checker.eligibility import Exit
from pippin.checker.graph import result_type
from pippin.compression import CompressionReport
from pippin.package.language_model import TOKENIZER_FILE, LanguageModel
from pippin.package.media import PROCESSOR_FILE, Media
from pippin.package.metadata import ComputeUnits, Loading
from pippin.package.program import Model
from pippin.package.speech import Audio, Ctc
from pippin.package.types import DType
from pippin.partition import Split
from pippin.verification.agreement import Agreement

_SWIFT_UNITS = {
    "all": ".all",
    "cpu_only": ".cpuOnly",
    "cpu_and_gpu": ".cpuAndGPU",
    "cpu_and_ne": ".cpuAndNeuralEngine",
}
_MOST_LISTED = 4
_USAGE = "pippin.load({path!r})"
_LANGUAGE_USAGE = "pippin.load_lm({path!r}).generate('Hello')"
_SPEECH_USAGE = "pippin.load_lm({path!r}).transcribe('talk.m4a')"
_PICTURE_USAGE = "pippin.load_lm({path!r}).generate('What is this?', images=['photo.jpg'])"
_HEARING_USAGE = "pippin.load_lm({path!r}).generate('What is said?', audio='talk.m4a')"
_READING_USAGE = "pippin.load_lm({path!r}).generate(images=['photo.jpg'])"
_TOKEN_USAGE = "pippin.load_lm({path!r}).session().feed([1, 2, 3])  # it has no tokenizer"


@dataclass
class Report:
    path: Path
    size_bytes: int
    target: str
    compute_units: ComputeUnits
    """What an app should load the package with."""
    functions: list[str]
    ops: int
    """Not counting constants."""
    seconds: float
    usage: str
    verification: Agreement | None = None
    compression: CompressionReport | None = None
    split: Split | None = None
    """How the model is shared with the CPU, if it is."""
    kept_in_float32: list[str] = field(default_factory=list)
    """The calls that `precision="auto"` found unsafe in float16."""
    float32_share: float = 0.0
    """Of the arithmetic, with each flexible size counted as 1."""
    float32_bytes: int = 0
    """What constants take beyond their size in float16."""
    findings: list[Finding] = field(default_factory=list)
    exits: list[Exit] = field(default_factory=list)
    """Under `cpu_and_ne`, the ops at which a call leaves the Neural Engine and comes back."""
    units_because: list[str] = field(default_factory=list)
    """The rules that it would break under `all`."""
    traffic: list[Traffic] = field(default_factory=list)
    """What a call moves and holds, for each function of each part."""

    @staticmethod
    def of(models: list[Model], path: Path, size: int, started: float, **results: Any) -> "Report":
        """`started` is by `time.perf_counter`."""
        ops = [
            op for part in models for each in part.programs().values() for op in each.block.walk()
        ]
        work = [(arithmetic(op), result_type(op).dtype is DType.FP32) for op in ops]
        constants = (each for part in models for each in part.constants())
        facts: dict[str, Any] = {
            "ops": len(ops),
            "traffic": [each for part in models for each in all_traffic(part)],
            "exits": [each for part in models for each in _exits(part)],
            "float32_share": sum(n for n, is_wide in work if is_wide)
            / (sum(n for n, _ in work) or 1),
            "float32_bytes": sum(each.nbytes for each in constants if each.dtype is DType.FP32)
            // 2,
        }
        for first in models[:1]:
            facts["target"], facts["functions"] = str(first.target), list(first.functions)
            facts["compute_units"] = Loading.units(first)
            if facts["compute_units"] != "all" and not LanguageModel.read(first):
                rules = (each.rule for each in faults_of_units(first, "all"))
                facts["units_because"] = list(dict.fromkeys(rules))
            language = _LANGUAGE_USAGE if TOKENIZER_FILE in first.attachments else _TOKEN_USAGE
            if (about := LanguageModel.read(first)) and PROCESSOR_FILE in first.attachments:
                takes_no_text = about.start_tokens and not about.source_vocabulary
                language = _READING_USAGE if takes_no_text else _PICTURE_USAGE
            if (media := Media.read(first)) and media.hearing:
                language = _HEARING_USAGE
            facts["usage"] = language if about else _USAGE
            if Ctc.read(first) or (Audio.read(first) and TOKENIZER_FILE in first.attachments):
                facts["usage"] = _SPEECH_USAGE
        facts |= results
        facts["usage"] = facts["usage"].format(path=str(path))
        return Report(path=path, size_bytes=size, seconds=time.perf_counter() - started, **facts)

    def __str__(self) -> str:
        kept = self.kept_in_float32
        if len(kept) > _MOST_LISTED:
            kept = [*kept[:_MOST_LISTED], f"and {len(kept) - _MOST_LISTED} more"]
        if self.float32_share:
            cost = f"{self.float32_share:.2%} of the arithmetic"
            kept = [f"{cost}, and {decimal(self.float32_bytes)} more of weights", *kept]
        rules = dict.fromkeys(finding.rule for finding in self.findings)
        native = self.verification.native if self.verification else []
        verified = str(replace(self.verification, native=[])) if self.verification else "no"
        if self.compression and (self.compression.saved_sqnr is not None or not self.verification):
            verified = f"before compression, {verified}" if self.verification else ""
        because = f" (.all has {', '.join(self.units_because)})" if self.units_because else ""
        slow = (each for each in self.findings if each.rule.startswith("N-SLOW"))
        places = (f"at {op.op} ({op.source or op.name}): {op.reason}" for op in self.exits)
        exits = list(dict.fromkeys(places))
        is_one = len(self.traffic) == 1
        calls = [str(each) if is_one else f"{each.function} {each}" for each in self.traffic]
        if len(calls) > _MOST_LISTED:
            calls[_MOST_LISTED:] = [f"and {len(calls) - _MOST_LISTED} more (see `pippin inspect`)"]
        lines = {
            "Verified": verified,
            **(self.compression.lines() if self.compression else {}),
            "On Core ML": "; ".join(map(str, native)),
            "Split": str(self.split or ""),
            "Functions": ", ".join(self.functions) if len(self.functions) > 1 else "",
            "One call": f"\n{'':14}".join(calls),
            "In float32": "; ".join(kept),
            "Leaves ANE": "; ".join(exits[:_MOST_LISTED]) + "; ..." * (len(exits) > _MOST_LISTED),
            "Slow": " ".join(dict.fromkeys(f"{each.symptom} {each.fix}" for each in slow)),
            "Warnings": f"{', '.join(rules)} (see `pippin check`)" if rules else "",
            "In Python": self.usage,
            "In Swift": f"load with computeUnits = {_SWIFT_UNITS[self.compute_units]}{because}",
        }
        facts = f"{decimal(self.size_bytes)}, {self.ops} ops, {self.target} or later"
        head = f"Wrote {self.path} in {self.seconds:.1f} s: {facts}."
        return "\n".join(
            [head, *(f"  {label + ':':12}{text}" for label, text in lines.items() if text)]
        )


def _exits(model: Model) -> list[Exit]:
    if Loading.units(model) != "cpu_and_ne":
        return []
    return [each for function in neural_engine(model) for each in function.exits if each.splits]


def size_on_disk(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())
