"""Pure NumPy: layouts, aggregation rules, norms, codecs and states. Private."""
