"""Scripts for those who work on gradnet. They are not installed."""
