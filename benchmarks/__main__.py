"""Runs each benchmark beside its peer, and prints the tables of docs/performance.md.

    python -m benchmarks --peer FOLDER [--work FOLDER] [--cpu] [SECTION ...]

`make bench` installs the newest coremltools into the peer folder and runs them all.
"""

import argparse
import compileall
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENCODERS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "microsoft/resnet-50",
    "google/vit-base-patch16-224",
]
WHISPER, WAV2VEC2 = "openai/whisper-tiny", "facebook/wav2vec2-base-960h"
TRANSLATORS = {"google-t5/t5-small": "translate English to German: ", "facebook/bart-large-cnn": ""}
PLAIN_INT4 = {"compress": {"format": "int4", "method": "round"}}
CALIBRATED_INT4 = {"compress": {"format": "int4"}}


def childrens_cpu_time():
    times = os.times()
    return times.children_user + times.children_system


class Bench:
    def __init__(self, peer, work, clock):
        self.peer, self.work, self.clock = peer, work, clock

    def run(self, *arguments, as_peer=False):
        """A fresh process: its whole time, and its lines of JSON."""
        environment = os.environ | ({"PYTHONPATH": str(self.peer)} if as_peer else {})
        command = [sys.executable, "-m", *map(str, arguments)]
        start = self.clock()
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{' '.join(command)} failed:\n{done.stderr[-2000:]}")
        lines = [json.loads(line) for line in done.stdout.splitlines() if line[:2] == '{"']
        return self.clock() - start, lines

    def convert(self, *leading, path, trailing=(), as_peer=False):
        shutil.rmtree(self.work / path, ignore_errors=True)
        whole, (figures,) = self.run(*leading, self.work / path, *trailing, as_peer=as_peer)
        return figures | {"whole": whole}

    def ours(self, source, path="ours.mlpackage", **options):
        how = {"path": path, "trailing": [json.dumps(options)]}
        return self.convert("benchmarks.convert", "pippin", source, **how)

    def command(self, source):
        """The time of `pippin convert`, with its defaults."""
        shutil.rmtree(path := self.work / "command.mlpackage", ignore_errors=True)
        return self.run("pippin", "convert", source, "-o", path)[0]

    def peer_llm(self, source, *flags):
        how = {"path": "peer.mlpackage", "trailing": flags, "as_peer": True}
        return self.convert("benchmarks.peer_llm", source, **how)

    def peer_routes(self, source):
        how = {"path": "peer.mlpackage", "as_peer": True}
        routes = [
            self.convert("benchmarks.convert", way, source, **how) for way in ("trace", "export")
        ]
        return min(routes, key=lambda figures: figures["whole"])

    def checkpoint(self, name):
        # A child's peak memory starts at its parent's, so this process must stay small.
        self.run("benchmarks.checkpoints", name, self.work / name)
        return self.work / name


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def table(*headings):
    print()
    row(*headings)
    print("|---" * len(headings) + "|")


def conversion_table():
    table("Conversion", "Whole process", "Times as fast", "Without imports", "Peak GB", "Ops")


def conversion_row(title, ours, peer=None):
    def pair(key, form):
        return " / ".join(form.format(each[key]) for each in (ours, peer) if each and key in each)

    ratio = f"{peer['whole'] / ours['whole']:.1f}" if peer else ""
    forms = {"seconds": "{:.1f} s", "peak_gb": "{:.1f}", "ops": "{:,}"}
    others = (pair(key, form) if key in ours else "" for key, form in forms.items())
    row(title, pair("whole", "{:.1f} s"), ratio, *others)


def default_rows(bench, title, source, peer):
    conversion_row(title, bench.ours(source, verify=True), peer)
    conversion_row(f"{title}, by the command", {"whole": bench.command(source)}, peer)
    conversion_row(f"{title}, unverified", bench.ours(source), peer)


def small_models(bench):
    conversion_table()
    default_rows(bench, "SmolLM2-135M", SMOL, bench.peer_llm(SMOL))
    for layout in ("swift", "ane"):
        figures = bench.ours(SMOL, layout=layout, verify=True)
        conversion_row(f"SmolLM2-135M, `{layout}` layout", figures)
    for source in ENCODERS:
        default_rows(bench, source.partition("/")[2], source, bench.peer_routes(source))
    conversion_row("`istft` of 4,096 points", bench.convert("benchmarks.istft", path="i.mlpackage"))


def speech(bench):
    conversion_table()
    peer = bench.convert("benchmarks.peer_whisper", WHISPER, path="peer.mlpackage", as_peer=True)
    default_rows(bench, "whisper-tiny", WHISPER, peer)
    table("On the portable runtime", "Pippin", "PyTorch in float32")
    for source, lengths in ((WHISPER, (30, 180)), (WAV2VEC2, (10,))):
        bench.ours(source, verify=True)
        for seconds in lengths:
            package = bench.work / "ours.mlpackage"
            _, (times,) = bench.run("benchmarks.transcribe", package, source, seconds)
            cells = (f"{times[who]:.2f} s" for who in ("pippin", "transformers"))
            row(f"{source.partition('/')[2]}, {seconds} s of speech", *cells)


def compression(bench):
    conversion_table()
    peer = bench.peer_llm(SMOL, "--int4")
    conversion_row("SmolLM2-135M, int4, rounded, unverified", bench.ours(SMOL, **PLAIN_INT4), peer)
    conversion_row(
        "SmolLM2-135M, int4, calibrated, unverified", bench.ours(SMOL, **CALIBRATED_INT4), peer
    )


def large_models(bench):
    conversion_table()
    llama = bench.checkpoint("llama-1b")
    default_rows(bench, "Llama 3.2 1B's shape", llama, bench.peer_llm(llama))
    mistral = bench.ours(bench.checkpoint("mistral-7b"), "7b.mlpackage", **PLAIN_INT4)
    conversion_row("Mistral 7B's shape, int4, rounded, unverified", mistral)


def traffic(bench):
    for title, source in (
        ("SmolLM2", SMOL),
        ("Llama 3.2 1B's shape", bench.checkpoint("llama-1b")),
    ):
        for layout in ("gpu", "ane"):
            bench.ours(source, f"{layout}.mlpackage", layout=layout, context=2048)
        bench.peer_llm(source)
        packages = (bench.work / f"{name}.mlpackage" for name in ("gpu", "ane", "peer"))
        least, *counts = bench.run("benchmarks.traffic", source, *packages)[1]
        table(f"{title}, MB", "Lower bound", "`gpu`", "`ane`", "coremltools")
        for case, bound in least.items():
            cells = (f"{each[case] / 1e6:,.0f} ({each[case] / bound:.2f})" for each in counts)
            row(case, f"{bound / 1e6:,.0f}", *cells)


def running(bench):
    bench.ours(SMOL, "fp16.mlpackage")
    bench.ours(SMOL, "int4.mlpackage", **PLAIN_INT4)
    packages = bench.work / "fp16.mlpackage", bench.work / "int4.mlpackage"
    _, (speeds,) = bench.run("benchmarks.decode", *packages)
    table("On the portable runtime", "Pippin", "PyTorch in float32")
    for kind in ("fp16", "int4"):
        rates = (
            f"{speeds[f'{who}_tokens_per_second']:.0f} tokens/s" for who in (kind, "transformers")
        )
        row(f"SmolLM2-135M in {kind}, decoding", *rates)
        times = (
            f"{1000 * speeds[f'{who}_prefill_seconds']:.0f} ms" for who in (kind, "transformers")
        )
        row(f"SmolLM2-135M in {kind}, a prompt of 128 tokens", *times)
    for each in bench.run("benchmarks.predict", as_peer=True)[1]:
        row(
            f"{each['model']} from coremltools",
            f"{each['portable_ms']:.0f} ms",
            f"{each['eager_ms']:.0f} ms",
        )
    for source, prefix in TRANSLATORS.items():
        bench.ours(source, "seq2seq.mlpackage", verify=True)
        package = bench.work / "seq2seq.mlpackage"
        _, (times,) = bench.run("benchmarks.translate", package, source, prefix)
        row(f"{source}, a reply", *(f"{times[who]:.2f} s" for who in ("pippin", "transformers")))


def memory(bench):
    table("Running", "Package", "Peak memory beyond imports", "Times the package")
    sources = {"SmolLM2-135M": SMOL, "Llama 3.2 1B's shape": bench.checkpoint("llama-1b")}
    for title, source in sources.items():
        bench.ours(source, "int4.mlpackage", **PLAIN_INT4)
        _, (figures,) = bench.run("benchmarks.memory", bench.work / "int4.mlpackage")
        size, peak = figures.values()
        row(f"{title}, int4", f"{size:,.0f} MB", f"{peak:,.0f} MB", f"{peak / size:.2f}")


def commands(bench):
    bench.ours(bench.checkpoint("llama-1b"), "1b.mlpackage")
    smol, large = bench.work / "smol.mlpackage", bench.work / "1b.mlpackage"
    table("Command", "Whole process")
    for title, *arguments in [
        ("`--help`", "--help"),
        ("`convert`, SmolLM2", "convert", SMOL, "-o", smol),
        ("`generate`, SmolLM2, a short answer", "generate", smol, "What is the capital of France?"),
        ("`verify`, SmolLM2", "verify", smol, SMOL),
        ("`explain`, SmolLM2", "explain", SMOL),
        (
            "`compress`, SmolLM2 to int8",
            "compress",
            smol,
            "-o",
            bench.work / "8.mlpackage",
            "--compress",
            "int8",
        ),
        ("`inspect`, 1B", "inspect", large),
        ("`check`, 1B", "check", large),
    ]:
        row(title, f"{bench.run('pippin', *arguments)[0]:.2f} s")


def scaling(bench):
    table("Ten times the", "From", "To", "Times as long")
    for name, seconds in bench.run("benchmarks.scaling")[1][0].items():
        small, large = seconds.values()
        row(
            name, *(f"{size}: {taken} s" for size, taken in seconds.items()), f"{large / small:.1f}"
        )


SECTIONS = {
    each.__name__: each
    for each in (
        small_models,
        speech,
        compression,
        large_models,
        traffic,
        running,
        memory,
        commands,
        scaling,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--peer", type=Path, required=True, help="holds the peer's coremltools")
    parser.add_argument("--work", type=Path, help="keeps the checkpoints; needs 30 GB")
    parser.add_argument("--cpu", action="store_true", help="time processes by their CPU time")
    given = parser.parse_args()
    # As pip does for the peer. An editable install may never have been compiled.
    compileall.compile_dir(Path(__file__).parents[1] / "src", quiet=1)
    clock = childrens_cpu_time if given.cpu else time.perf_counter
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(given.peer.resolve(), given.work or Path(scratch), clock)
        for section in given.sections or SECTIONS:
            SECTIONS[section](bench)
