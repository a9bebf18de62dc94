"""Whole models, with seeded weights, of the kinds that a compiler finds hard.

YOLOv8n has NonMaxSuppression in its graph, with a threshold that 300 or 10,000 scores pass. The Conformer has relative
positions and a dynamic length, and DETR a dynamic height and width.
"""

from benchmarks.seeded import VARIED
from benchmarks.suites import Settings
from benchmarks.suites.speed import survey
from benchmarks.table import Table

VARIED_ROWS = VARIED


def varied(settings: Settings) -> list[Table]:
    """YOLOv8n with NMS, MobileNetV2 in f32 and int8, and a Conformer and DETR with dynamic sizes."""
    return [survey("Varied models", [VARIED[name] for name in settings.only or VARIED], settings)]
