"""What can go wrong with reducers, and between nodes. A path's failure excuses nothing."""

import math

from tests.simulation import faults
from tests.simulation.deputy import PHASES

_OF_A_PROCESS = [
    *(faults.crash, faults.leave, faults.freeze, faults.partition, faults.repeat_messages),
    *(faults.reset_control_channel, faults.stall_control_channel, faults.lose_messages_one_way),
]


def _hang(world, node):
    """For good, and its connections stay open."""
    node.hinder()
    node.alive = False


def _reducers(world):
    return [node for node in world.living + world.spares if node.control and node.site.contact[0]]


def _set_trap(world, strike):
    """Hit the next reducer that reaches some phase. The short ones would be missed otherwise."""
    phase = world.random.choice(PHASES)

    def sprung(node):
        world.clock.note(node.name, f"FAULT of a reducer, {phase}")
        world.checks.seen["reducer is hit", type(node).__name__, phase] += 1
        strike(node)

    world.traps[phase].append(sprung)


def _block(world, callee):
    """From some peers or all, with a refusal or without a word, perhaps for good."""
    random = world.random
    refused, seconds = random.random() < 0.5, random.choice([0.0, 0.5, 3.0, math.inf])
    callers = [peer for peer in world.living if peer is not callee]
    for caller in random.sample(callers, min(len(callers), random.choice([1, 1, 5]))):
        world.topology.block(caller, callee, refused, seconds)


def reducer_fails(world, peer):
    def strike(node):
        way, delay = world.random.choice([*_OF_A_PROCESS, _hang]), world.random.choice([0.0, 0.02])
        world.clock.at(world.clock.now + delay, lambda: node.alive and way(world, node))

    _set_trap(world, strike)


def idle_reducer_fails(world, peer):
    if reducers := _reducers(world):
        world.random.choice([*_OF_A_PROCESS, _hang])(world, world.random.choice(reducers))


def path_fails(world, peer):
    if reducers := _reducers(world):
        _block(world, world.random.choice(reducers))


def path_fails_in_mid_share(world, peer):
    _set_trap(world, lambda node: _block(world, node))


def share_does_not_reach_the_coordinator(world, peer):
    def strike(node):
        upload = node.deputy.upload
        upload.reset() if world.random.random() < 0.5 else upload.stall(math.inf)

    world.traps["surrendering"].append(strike)


def share_is_damaged(world, peer):
    world.damages += world.random.randint(1, 4)


def reducer_has_no_memory(world, peer):
    if reducers := _reducers(world):
        world.random.choice(reducers).deputy.reducer.out_of_memory = True


def another_reducer_joins(world, peer):
    """Perhaps under the name of one that lingers."""
    world.add_spare(world.random.choice([None, *(spare.name for spare in world.spares)]))


MESH_FAULTS = [
    *(reducer_fails, reducer_fails, reducer_fails, idle_reducer_fails, another_reducer_joins),
    *(path_fails, path_fails_in_mid_share, path_fails_in_mid_share),
    *(share_does_not_reach_the_coordinator, share_is_damaged, reducer_has_no_memory),
]
