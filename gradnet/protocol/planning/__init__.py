"""How the coordinator divides an attempt among the reducers.

planner     has paths and links probed, and keeps each plan for as long as it holds
candidates  which nodes may reduce at all, and which of them share a link
routes      the connected nodes, how each reaches the others, and their tickets for one another
probing     tries the paths and measures the links
division    the shares for the links as they are known, or the star if that is faster
cost        the cost model, and the division of blocks that is best under it
windows     how much may be in flight to each reducer
"""
