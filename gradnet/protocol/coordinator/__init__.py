"""The coordinator's side, from `machine` down.

outbox, plausibility            its actions; checks on what nodes claim
succession, admission, spares   which run it serves; who may join; dedicated reducers
belonging                       whether a peer's job and checkpoint fit the run
run, roster, absences           one run; its members; those that may return
hangs                           members whose loop stands still
steps, attempts                 decide about the open `step` and its `attempt`, which hold data
layouts, outcome                which tensors a result has; its rule and its commit
joiners, drift                  giving peers the group's state; whose state that is
lender, target                  leases; `target_weight`
screening, outliers             bounding contributions; finding faulty peers
ledger, series, stragglers      counters and records; their course; who slows the run
status, summary, wording        all that, as told to people
"""
