"""Print how many multiply-adds a cycle llvm-mca expects of the register tile's inner loop on Neoverse cores.

This is a model of a core's ports, with all data in L1. It is no measurement.
"""

import re
import subprocess
import tempfile
from pathlib import Path

from emulate import program

from glassine.jit import targets
from glassine.jit.launch import compiling_for
from glassine.kernels.matmul import panels, tile
from glassine.kernels.matmul.formats import Float32, Int8

LLVM = 22
CORES = {"neoverse-n1": "dotprod", "neoverse-n2": "i8mm", "neoverse-v1": "i8mm", "neoverse-v2": "i8mm"}
TILES = [(Float32(), "neon"), (Int8(), "neon"), (Int8(), "dotprod"), (Int8(), "i8mm")]
PRODUCTS = {"fmla": 4, "mul": 8, "sdot": 16, "usdot": 16, "sudot": 16}
"""How many products each instruction makes."""
ITERATIONS = 200


def innermost_loops(image):
    """Yield the instructions of each loop that holds no other, with both sides of any branch in it."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "tile.o")).write_bytes(image)
        command = [program(f"llvm-objdump-{LLVM}"), "--disassemble", "--no-show-raw-insn", path]
        listing = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    code = {int(address, 16): text for address, text in re.findall(r"^ *(\w+): +\t(.*)$", listing, re.MULTILINE)}
    jumps = {at: int(to[1], 16) for at, text in code.items() if (to := re.search(r"0x(\w+) <", text))}
    for end, start in jumps.items():
        if start < end and not any(start <= to < at < end for at, to in jumps.items()):
            yield [re.sub(r"0x\w+ <.*", ".", code[at]) for at in range(start, end + 4, 4)]


def products(instructions):
    return sum(PRODUCTS.get(text.split()[0], 0) for text in instructions if re.match(r"\w+\tv", text))


def cycles(instructions, core):
    command = [program(f"llvm-mca-{LLVM}"), "-mtriple=aarch64", f"-mcpu={core}", f"-iterations={ITERATIONS}"]
    report = subprocess.run(command, input="\n".join(instructions), check=True, capture_output=True, text=True).stdout
    return int(re.search(r"Total Cycles: +(\d+)", report)[1]) / ITERATIONS


def main():
    print("| Tile | Target | Rows |", " | ".join(CORES), "|\n|---|---|---|" + "---|" * len(CORES))
    for kind, name in TILES:
        with compiling_for(target := targets.named(f"aarch64-linux-{name}")):
            body = max(innermost_loops(tile._routine(kind, "rows", panels.width())().image), key=products)
            height = kind.height
        has_extra_row = any(text.startswith("sdot") for text in body)  # it sums B, and does not count
        useful = products(body) * height / (height + has_extra_row)
        rates = [
            f"{useful / cycles(body, core):.1f}" if {*target.features} <= {*targets.named(best).features} else "-"
            for core, best in CORES.items()
        ]
        print(f"| {kind.name} | `{name}` | {height} |", " | ".join(rates), "|")


if __name__ == "__main__":
    main()
