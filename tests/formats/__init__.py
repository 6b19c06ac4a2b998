"""Files that a release wrote. They are never changed, and must open in every later release."""
