"""Many architectures with seeded weights, across vision, audio, text, recommendation and tables.

To keep a run short, each has its real widths and input sizes but few layers, and embedding tables have 8,192 rows. The
first and last layers therefore weigh more than in the whole model. The list and the sizes were fixed before any timing.
"""

from benchmarks.seeded import UNTUNED, WIDE
from benchmarks.suites import Settings
from benchmarks.suites.speed import survey
from benchmarks.table import Table

WIDE_ROWS = (*UNTUNED, *WIDE)

_ROUND_SECONDS = 0.12


def wide(settings: Settings) -> list[Table]:
    """34 architectures from both exporters, with fixed and dynamic sizes. --only takes architectures or rows."""
    chosen = [
        row for name, row in WIDE.items() if not settings.only or {name, name.rsplit("-", 2)[0]} & {*settings.only}
    ]
    return [survey("Many architectures", chosen, settings, _ROUND_SECONDS)]
