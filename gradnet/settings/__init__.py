"""Settings: models, value types and limits, and the reader of flags, variables and files."""
