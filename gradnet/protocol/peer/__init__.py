"""A peer's side, from `member` down.

uplink, greeting                its actions; what it says when it dials again
outstanding, turnout            the contribution under way; which steps it was in
inbox, catch_up                 results that the caller has yet to see; getting those it lacks
sync, loans, pace               its half of `joiners`, `lender` and `target`
"""
