"""Messages and state machines, without I/O and without a clock. Private.

There are two machines: `Machine` is the coordinator's and `Member` a peer's. Each takes events and
gives actions. docs/architecture.md follows a gradient through them.

What both sides share:
    messages, traffic, transfers    the control messages; `fields` has the values inside them
    wire                            messages to msgpack and back, checked
    actions, events                 what a machine asks of its driver; a reducer's news for it
    history, ranges                 retained results; sets of places in a data set
    tickets, timing                 how nodes know each other; times that follow from settings

A peer's side, from `member` down:
    uplink, greeting                its actions; what it says when it dials again
    outstanding, turnout            the contribution under way; which steps it was in
    inbox, catch_up                 results that the caller has yet to see; getting those it lacks
    sync, loans, pace               its half of `joiners`, `lender` and `target`

The coordinator's side, from `machine` down:
    outbox, plausibility            its actions; checks on what nodes claim
    succession, admission, spares   which run it serves; who may join; dedicated reducers
    run, roster, absences           one run; its members; those that may return
    steps, attempts                 decide about the open `step` and its `attempt`, which hold data
    layouts, outcome                which tensors a result has; its rule and its commit
    joiners, drift                  giving peers the group's state; whose state that is
    lender, target                  leases; `target_weight`
    screening, outliers             bounding contributions; finding faulty peers
    ledger, series, stragglers      counters and records; their course; who slows the run
    status, summary, wording        all that, as told to people

The coordinator's planning, from `planner` down:
    mesh, nodes, survey             who is connected, who reaches whom, and how fast
    division, windows               how many blocks each reducer gets; how much may be under way
"""
