"""Times the loading of a large 5-gram model, from its ARPA file and then from the cache.

  python -m tools.measure_arpa --ngrams=20000000

The n-grams are random, over 8,192 pieces, and stand in no order. Most lack their suffix, which makes the most work.
"""

import argparse
import json
import os
import resource
import tempfile
import time

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rnnt.decoding import NgramScorer

PIECES = ["<blank>", "<unk>", *(f"{'▁' * (number % 2)}p{number}" for number in range(8190))]
SHARES = (0.1, 0.25, 0.35, 0.3)
"""Of the orders from 2 up."""
_BLOCK = 500_000


def write_arpa(path: str, count: int) -> None:
    rng, words = np.random.default_rng(0), pa.array([*PIECES[1:], "<s>", "</s>"])
    weights, size = pa.array([f"{-x:.6f}" for x in rng.uniform(0, 5, 10_000)]), len(PIECES) - 1
    sections = [np.arange(size + 2, dtype=np.int16)[:, None]]
    for share in SHARES:
        histories = sections[-1][: size if len(sections) == 1 else None]
        parents, last = np.divmod(rng.choice(len(histories) * size, round(count * share), replace=False), size)
        sections.append(np.column_stack([histories[parents], last.astype(np.int16)]))
    with open(path, "wb") as file:
        file.write("".join(["\\data\\\n", *(f"ngram {x.shape[1]}={len(x)}\n" for x in sections)]).encode())
        for section in sections:
            file.write(f"\n\\{section.shape[1]}-grams:\n".encode())
            for block in np.split(section, range(_BLOCK, len(section), _BLOCK)):
                log_probs, backoffs = (weights.take(rng.integers(len(weights), size=len(block))) for _ in range(2))
                ngrams = pc.binary_join_element_wise(*(words.take(column) for column in block.T), " ")
                fields = [log_probs, ngrams] if section is sections[-1] else [log_probs, ngrams, backoffs]
                lines = pa.ListArray.from_arrays([0, len(block)], pc.binary_join_element_wise(*fields, "\t"))
                file.write(pc.binary_join(lines, "\n")[0].as_buffer().to_pybytes() + b"\n")
        file.write(b"\n\\end\\\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ngrams", type=int, default=20_000_000)
    count = parser.parse_args().ngrams
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        write_arpa(path := os.path.join(folder, "lm.arpa"), count)
        for source in ("file", "cache"):
            began, busy = time.perf_counter(), time.process_time()
            NgramScorer(path, PIECES)
            times = {"seconds": time.perf_counter() - began, "cpu_seconds": time.process_time() - busy}
            sizes = {"file_mb": os.path.getsize(path) / 1e6, "peak_mb": resource.getrusage(0).ru_maxrss / 1e3}
            print(json.dumps({"from": source, **{key: round(x, 1) for key, x in (times | sizes).items()}}), flush=True)


if __name__ == "__main__":
    main()
