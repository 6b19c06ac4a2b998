"""Moved to `norms.py`."""

from gradnet.tensors.norms import Gauge, Measure, PackedMeasures, measures_of

__all__ = ["Gauge", "Measure", "PackedMeasures", "measures_of"]
