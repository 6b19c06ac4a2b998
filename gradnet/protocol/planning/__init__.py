"""The coordinator's planning, from `planner` down.

mesh, nodes, survey             who is connected, who reaches whom, and how fast
division, windows               how many blocks each reducer gets; how much may be under way
"""
