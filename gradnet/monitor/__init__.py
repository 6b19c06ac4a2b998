"""What people can see of a run: its records and reports, the metrics and the dashboard."""
