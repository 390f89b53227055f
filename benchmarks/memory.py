"""The memory that a language model takes on the portable runtime. Prints one line of JSON.

python -m benchmarks.memory PACKAGE
"""

import json
import sys
from pathlib import Path

import psutil

from benchmarks.measure import peak_bytes
from pippin.generation import load_lm

PROMPT_TOKENS, NEW_TOKENS = 32, 8

if __name__ == "__main__":
    package, imports = Path(sys.argv[1]), psutil.Process().memory_info().rss
    session = load_lm(package, backend="portable").session()
    session.advance(list(range(PROMPT_TOKENS)))
    for token in range(NEW_TOKENS):
        session.advance([token])
    size = sum(file.stat().st_size for file in package.rglob("*") if file.is_file())
    print(json.dumps({"package_mb": size / 1e6, "peak_mb": (peak_bytes() - imports) / 1e6}))
