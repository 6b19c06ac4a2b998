"""Pure NumPy: layouts, aggregation rules, norms and clipping. Private."""
