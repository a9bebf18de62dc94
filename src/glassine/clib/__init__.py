"""Write a model as a shared library with a C interface, which needs neither Python nor LLVM.

The library holds the same generated code that runs under Python: kernels, the interpreter and the thread pool. The C in
`c/` stands in for the executor, and reads each `Program` from tables that `tables.py` writes.
"""

from glassine.clib.library import SUFFIXES, write_library

__all__ = ["SUFFIXES", "write_library"]
