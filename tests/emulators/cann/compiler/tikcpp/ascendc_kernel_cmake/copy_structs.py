"""Copies the kernels' argument structs out of their preprocessed sources, as text, as CANN does.

Only the structs that they hold come along. A constant, an enum, an alias or a base class stays
behind, so a struct that needs one does not compile in the stubs.
"""

import argparse
import re
import subprocess
from itertools import accumulate
from pathlib import Path


def definition(name, code):
    start = re.search(rf"^\s*struct\s+{name}\s*{{", code, re.MULTILINE)
    if not start:
        return None
    depths = accumulate(({"{": 1, "}": -1}.get(c, 0) for c in code[start.end() :]), initial=1)
    length = next(i for i, depth in enumerate(depths) if depth == 0)
    return code[start.start() : start.end() + length] + ";\n"


def copy(name, code, copied):
    """Adds a struct to `copied`, after the structs of its members."""
    if name not in copied and (text := definition(name, code)):
        for member_type in dict.fromkeys(re.findall(r"[{;]\s*(\w+)\s+\w", text)):
            copy(member_type, code, copied)
        copied[name] = text


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--compiler")
    parser.add_argument("--includes", nargs="+")
    parser.add_argument("--kernel", nargs=2, action="append", metavar=("STRUCT", "SOURCE"))
    args = parser.parse_args()
    preprocess = [args.compiler, "-std=c++17", "-E", "-P", "-DASCENDC_CPU_DEBUG"]
    preprocess += [f"-I{folder}" for folder in args.includes]
    copied = {}
    for struct, source in args.kernel:
        if struct not in copied:
            copy(struct, subprocess.check_output([*preprocess, source], text=True), copied)
    args.output.write_text("#include <stdint.h>\n" + "".join(copied.values()))


if __name__ == "__main__":
    main()
