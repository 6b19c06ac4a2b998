"""What people can see of a run. It reads the coordinator's state, and never changes it.

routes          `Monitor`: the HTTP routes, the log and the timeline
status          `RunMonitor`: one run's stats, peers and step records
summary         the sentence on what the run is doing
step_records    the records of recent steps; `series` condenses them for charts
stragglers      who slows the run; `outliers` finds whose gradients stand apart
reports         the JSON models; `openapi` describes them
metrics         `/metrics`, for Prometheus
dashboard/      the web page
"""
