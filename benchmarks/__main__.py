"""Runs each benchmark beside its peer, and prints the tables of docs/performance.md.

    python -m benchmarks --peer FOLDER [--work FOLDER] [SECTION ...]

`make bench` installs the newest coremltools into the peer folder and runs them all.
"""

import argparse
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
    "openai/whisper-tiny",
]
TRANSLATORS = {"google-t5/t5-small": "translate English to German: ", "facebook/bart-large-cnn": ""}
PLAIN_INT4 = {"compress": {"format": "int4", "method": "round"}}
CALIBRATED_INT4 = {"compress": {"format": "int4"}}


class Bench:
    def __init__(self, peer, work):
        self.peer, self.work = peer, work

    def run(self, *arguments, as_peer=False):
        """A fresh process: its whole time, and its lines of JSON."""
        environment = os.environ | ({"PYTHONPATH": str(self.peer)} if as_peer else {})
        command = [sys.executable, "-m", *map(str, arguments)]
        start = time.perf_counter()
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{' '.join(command)} failed:\n{done.stderr[-2000:]}")
        lines = [json.loads(line) for line in done.stdout.splitlines() if line[:2] == '{"']
        return time.perf_counter() - start, lines

    def convert(self, *leading, path, trailing=(), as_peer=False):
        shutil.rmtree(self.work / path, ignore_errors=True)
        whole, (figures,) = self.run(*leading, self.work / path, *trailing, as_peer=as_peer)
        return figures | {"whole": whole}

    def ours(self, source, path="ours.mlpackage", **options):
        how = {"path": path, "trailing": [json.dumps(options)]}
        return self.convert("benchmarks.convert", "pippin", source, **how)

    def peer_llm(self, source, *flags):
        how = {"path": "peer.mlpackage", "trailing": flags, "as_peer": True}
        return self.convert("benchmarks.peer_llm", source, **how)

    def peer_routes(self, source):
        how = {"path": "peer.mlpackage", "as_peer": True}
        routes = [
            self.convert("benchmarks.convert", way, source, **how) for way in ("trace", "export")
        ]
        return min(routes, key=lambda figures: figures["seconds"])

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
    table("Conversion", "Pippin", "coremltools", "Times as fast", "Whole process", "Peak GB", "Ops")


def conversion_row(title, ours, peer=None):
    def pair(key, form):
        return " / ".join(form.format(each[key]) for each in (ours, peer) if each)

    beside = (
        (f"{peer['seconds']:.1f} s", f"{peer['seconds'] / ours['seconds']:.1f}")
        if peer
        else ("", "")
    )
    others = pair("whole", "{:.0f} s"), pair("peak_gb", "{:.1f}"), pair("ops", "{:,}")
    row(title, f"{ours['seconds']:.1f} s", *beside, *others)


def small_models(bench):
    conversion_table()
    peer = bench.peer_llm(SMOL)
    conversion_row("SmolLM2-135M", bench.ours(SMOL), peer)
    conversion_row("SmolLM2-135M, verified", bench.ours(SMOL, verify=True), peer)
    for layout in ("swift", "ane"):
        conversion_row(f"SmolLM2-135M, `{layout}` layout", bench.ours(SMOL, layout=layout))
    conversion_row(
        "SmolLM2-135M, `ane` layout, verified", bench.ours(SMOL, layout="ane", verify=True)
    )
    for source in ENCODERS:
        name, peer = source.partition("/")[2], bench.peer_routes(source)
        conversion_row(name, bench.ours(source), peer)
        conversion_row(f"{name}, verified", bench.ours(source, verify=True), peer)


def compression(bench):
    conversion_table()
    peer = bench.peer_llm(SMOL, "--int4")
    conversion_row("SmolLM2-135M, int4, rounded", bench.ours(SMOL, **PLAIN_INT4), peer)
    conversion_row("SmolLM2-135M, int4, calibrated", bench.ours(SMOL, **CALIBRATED_INT4), peer)


def large_models(bench):
    conversion_table()
    llama = bench.checkpoint("llama-1b")
    peer = bench.peer_llm(llama)
    conversion_row("Llama 3.2 1B's shape", bench.ours(llama), peer)
    conversion_row("Llama 3.2 1B's shape, verified", bench.ours(llama, verify=True), peer)
    mistral = bench.ours(bench.checkpoint("mistral-7b"), "7b.mlpackage", **PLAIN_INT4)
    conversion_row("Mistral 7B's shape, int4, rounded", mistral)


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
    for each in (small_models, compression, large_models, traffic, running, commands, scaling)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--peer", type=Path, required=True, help="holds the peer's coremltools")
    parser.add_argument("--work", type=Path, help="keeps the checkpoints; needs 30 GB")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(given.peer.resolve(), given.work or Path(scratch))
        for section in given.sections or SECTIONS:
            SECTIONS[section](bench)
