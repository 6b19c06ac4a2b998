"""Messages and state machines, without I/O and without a clock. Private.

There are two state machines, `CoordinatorState` and `PeerState`. Each takes events and
gives actions. docs/architecture.md follows a gradient through them.

The one is in `coordinator/` and `planning/`, and the other in `peer/`.

What both sides share:
    messages, traffic, transfers    the control messages; `fields` has the values inside them
    wire                            messages to msgpack and back, checked
    actions, events                 what a machine asks of its driver; a reducer's news for it
    history, ranges                 retained results; sets of places in a data set
    jobs, lineage                   what a peer trains; which runs made a checkpoint's steps
    tickets, timing                 how nodes know each other; times that follow from settings
"""
