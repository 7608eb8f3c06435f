"""Saved runs whose times are chosen, and what their tables and charts say."""

import json
from xml.etree import ElementTree


def result(op="gelu", shape=(8, 64), dtype="float32", options=None, faults=None, **more):
    """`ms` gives each side's milliseconds."""
    times = more.pop("ms", {"fused eager": [1, 1, 1], "stock eager": [4, 4, 4]})
    return {
        "name": f"{op} {'x'.join(map(str, shape))}" + f" {dtype}" * (dtype != "float32"),
        "op": op,
        "shape": shape,
        "dtype": dtype,
        "backward": False,
        "options": options or {},
        "work": {"amount": 0.01, "unit": "GB"},
        "seconds": {side: [t / 1000 for t in values] for side, values in times.items()},
        "faults": faults or {},
        **more,
    }


def run_of(*results, **machine):
    return {
        "format": 1,
        "machine": {"processor": "P", "threads": "2", "backend": "cpu-avx2", **machine},
        "limits": {"GB": 20.0, "GFLOP": 100.0},
        "sides": list(dict.fromkeys(s for r in results for s in (*r["seconds"], *r["faults"]))),
        "results": list(results),
    }


def written(path, run):
    path.write_text(json.dumps(run))
    return str(path)


def rows(text):
    """A printed table's rows, each by the headings."""
    lines = [line for line in text.splitlines() if line.startswith("| ")]
    headings, *cells = [[cell.strip() for cell in line[2:-2].split(" | ")] for line in lines]
    return [dict(zip(headings, row)) for row in cells]


def texts(svg):
    return ["".join(text.itertext()) for text in ElementTree.parse(svg).iterfind(".//{*}text")]
