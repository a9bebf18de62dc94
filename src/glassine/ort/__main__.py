"""`python -m glassine.ort app.py`: run an unchanged program on glassine."""

from __future__ import annotations

import argparse
import atexit
import importlib.util
import os
import runpy
import sys

from glassine.ort.real import real_package
from glassine.ort.switch import install, swap


def main() -> int | str | None:
    """Run the program and return its exit status."""
    parser = argparse.ArgumentParser(
        prog="python -m glassine.ort",
        usage="%(prog)s [--verify] [--fallback] [--strict] [--padding skip] (PROGRAM.py | -m MODULE) [ARGUMENT ...]",
        description="Run a Python program with glassine in the place of ONNX Runtime.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--verify", action="store_true", help="run both engines on the program's inputs, and end with a comparison")
    add("--fallback", action="store_true", help="run a model that glassine refuses on ONNX Runtime, with a warning")
    add("--strict", action="store_true", help="plain arithmetic only: every node rounds as the model spells it")
    add("--padding", choices=("keep", "skip"), default="keep", help="with skip, padded positions of outputs are zeros")
    add("-m", dest="is_module", action="store_true", help="the program is a module, as in python -m")
    add("words", nargs=argparse.REMAINDER, metavar="PROGRAM", help="the program, then its own arguments")
    options = parser.parse_args()
    if not options.words:
        parser.error("name the program to run")
    program = options.words[0]
    if not (
        importlib.util.find_spec(program.partition(".")[0] or "-") if options.is_module else os.path.exists(program)
    ):
        parser.error(f"there is no {'module' if options.is_module else 'file'} {program}")
    if options.verify and options.padding == "skip":
        parser.error("--verify compares the padded positions too, so it cannot go with --padding skip")
    real = real_package()
    if real is None and (options.verify or options.fallback):
        flag = "--verify" if options.verify else "--fallback"
        parser.error(f"{flag} needs ONNX Runtime itself; run: pip install onnxruntime")
    install(fallback=options.fallback, strict=options.strict, padding=options.padding)
    if not options.verify:
        return _run(options.words, options.is_module)

    from glassine.ort import verify

    swap(real, verify.VerifiedSession)
    # At exit, so that the runs of threads that outlive the main one are in the table.
    atexit.register(lambda: print("\n" + verify.report(), file=sys.stderr))
    return _run(options.words, options.is_module) or int(verify.found_fault())


def _run(words: list[str], is_module: bool) -> int | str | None:
    sys.argv = list(words)
    try:
        if is_module:
            runpy.run_module(words[0], run_name="__main__", alter_sys=True)
        else:
            if not sys.flags.safe_path:
                sys.path[0] = os.path.dirname(os.path.realpath(words[0]))
            runpy.run_path(words[0], run_name="__main__")
    except SystemExit as ending:
        return ending.code
    return 0


if __name__ == "__main__":
    sys.exit(main())
