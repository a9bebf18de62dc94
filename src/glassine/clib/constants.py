"""The runtime's layouts and limits, as macros, so that the C never has numbers of its own for them."""

from __future__ import annotations

from glassine.clib.features import STATES
from glassine.clib.spelling import literal
from glassine.jit import pool, targets
from glassine.runtime import arenas
from glassine.runtime.instructions import FINISHED, NEVER, WORDS, Described, Fixed, Frame, Opcode

_POOL_LAYOUT = ("LINE", "ACQUIRE", "RELEASE", "STATES", "LOCK", "POOL", "INDEX")


def runtime_constants() -> dict[str, object]:
    """Return the value of each macro, by name."""
    enums = Fixed, Frame, Described, Opcode
    return {
        **{f"{kind.__name__.upper()}_{member.name}": member.value for kind in enums for member in kind},
        **{f"POOL_{name}": getattr(pool, f"_{name}") for name in _POOL_LAYOUT},
        "BLOCK_ALIGNMENT": 8 * pool._LINE,
        "MAX_THREADS": pool.MAX_THREADS,
        "FRAME_WORDS": len(Frame),
        "INSTRUCTION_WORDS": WORDS,
        "FINISHED": f"({FINISHED})",
        "NEVER": f"{NEVER}LL",
        "SPARE": arenas.SPARE,
        "HUGE_PAGE": arenas.HUGE_PAGE,
        **STATES,
        "TARGET_SETTING": literal(targets.SETTING),
    }
