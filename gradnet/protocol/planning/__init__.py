"""How the coordinator divides an attempt among the reducers.

planner     chooses the reducers, their shares, and how much may be in flight to each
routes      the connected nodes, who reaches whom, and their tickets for one another
probing     tries the paths and measures the links
cost        the cost model, and the division that is best under it
"""
