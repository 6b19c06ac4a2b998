"""A peer's state machine. Start reading at `PeerState`, which is made of the other modules' parts.

state            handles each event
hello            where the peer says that it stands when it dials again
contributions    the contribution under way, and which steps included this peer
results          the results that the caller has yet to take, and fetching missing ones
state_transfer, handover, leases, target_weight, averages
                 the peer's half of the coordinator's module of that name
"""
