"""What can go wrong. Each fault takes the world and the peer that it hits."""

from gradnet.protocol import actions

FAULTS = []


def fault(function):
    FAULTS.append(function)
    return function


def _hinder_a_while(world, peer):
    """For shorter or longer than either timeout."""
    seconds = world.random.uniform(0.1, 2.0)
    peer.hinder(seconds)
    return seconds


def _streams_of(peer):
    return [*peer.streams.values(), *peer.paths.shares]


# Processes


@fault
def crash(world, peer):
    world.checks.seen["peer dies", peer.phase] += 1
    peer.exit(abruptly=world.random.random() < 0.5)


@fault
def leave(world, peer):
    world.checks.seen["peer dies", peer.phase] += 1
    peer.run(peer.leave)


@fault
def freeze(world, peer):
    peer.freeze(_hinder_a_while(world, peer))


@fault
def all_peers_go(world, peer):
    way = world.random.choice([crash, leave])
    for other in world.living:
        way(world, other)


@fault
def restart_while_the_old_process_lingers(world, peer):
    world.add_peer(peer.name)


@fault
def another_peer_joins(world, peer):
    if len(world.living) < 5:
        world.add_peer()


@fault
def a_stranger_dials(world, peer):
    world.add_stranger(world.random.choice([peer.name, "stranger"]))


# The network


@fault
def reset_control_channel(world, peer):
    peer.hinder(0.1)
    peer.control.end.reset()


@fault
def stall_control_channel(world, peer):
    peer.control.end.stall(_hinder_a_while(world, peer))


@fault
def lose_messages_one_way(world, peer):
    peer.hinder(2.5 * world.config.heartbeat_timeout)
    world.random.choice([peer.control.end, peer.control.end.other]).go_deaf()


@fault
def repeat_messages(world, peer):
    peer.echo_until = world.clock.now + _hinder_a_while(world, peer)
    world.checks.echoing.add(peer)


@fault
def repeat_messages_of_a_newcomer(world, peer):
    """The first few on a channel would hardly ever be hit otherwise."""
    world.random.choice([crash, all_peers_go])(world, peer)
    world.add_peer()
    repeat_messages(world, world.peers[-1])


@fault
def partition(world, peer):
    peer.cut_off_until = world.clock.now + _hinder_a_while(world, peer)


@fault
def reset_streams(world, peer):
    """Perhaps again and again for a while, so that retries break too."""

    def reset():
        for stream in _streams_of(peer):
            if stream.open:
                stream.reset()

    seconds = world.random.choice([0.0, 0.5])
    peer.hinder(seconds + 0.25)
    for beat in range(1 + int(seconds / 0.025)):
        world.clock.at(world.clock.now + beat * 0.025, reset)


@fault
def stall_streams(world, peer):
    seconds = _hinder_a_while(world, peer)
    for stream in _streams_of(peer):
        stream.stall(seconds)


# The caller


@fault
def compute_slowly(world, peer):
    peer.extra_compute = world.random.uniform(0.1, 2.0)


@fault
def hang_while_the_others_crash(world, peer):
    def crash_the_others():
        for other in world.living:
            if other is not peer:
                crash(world, other)

    peer.extra_compute, delay = world.random.uniform(3.0, 7.0), world.random.uniform(0.1, 2.5)
    world.disturb(delay)
    world.clock.at(world.clock.now + delay, crash_the_others)


@fault
def go_away(world, peer):
    peer.time_away = world.random.uniform(0.1, 2.0)


@fault
def forget_to_catch_up(world, peer):
    peer.forgetful_until = world.clock.now + _hinder_a_while(world, peer)


@fault
def give_up_waiting(world, peer):
    peer.hinder()
    peer.run(setattr, peer, "impatient", True)


@fault
def send_non_finite(world, peer):
    peer.poisoned = True


@fault
def send_another_layout(world, peer):
    peer.hinder()
    peer.layouts.reverse()


@fault
def drift(world, peer):
    if peer.model and world.config.drift_steps:
        peer.model = peer.model._replace(drift=world.random.randint(1, 2))
        world.checks.drifted_at = world.clock.now


@fault
def round_differently(world, peer):
    if peer.model and peer.member and peer.member.position.step > peer.hello.claimed.step:
        peer.model = peer.model._replace(rounding=world.random.uniform(0, 1e-6))


# The coordinator


@fault
def reducer_runs_out_of_memory(world, peer):
    world.coordinator.reducer.out_of_memory = True


@fault
def coordinator_freezes(world, peer):
    seconds = world.random.uniform(0.1, 3.0)
    world.disturb(seconds)
    world.coordinator.freeze(seconds)


@fault
def coordinator_is_cut_off(world, peer):
    seconds = world.random.uniform(0.1, 2.0)
    world.coordinator.cut_off_until = world.clock.now + seconds
    world.disturb(seconds)
    world.checks.all_hindered(seconds)


@fault
def coordinator_restarts(world, peer):
    coordinator = world.coordinator

    def restart():
        coordinator.spare()
        coordinator.stop()
        world.restart_coordinator()

    if world.journal:
        coordinator.run(restart)


@fault
def coordinator_is_killed(world, peer):
    """Now, or between two of its actions. The journal may lose its tail, or all."""
    coordinator, choose = world.coordinator, world.random.choice

    def die():
        lost = choose([0, 0, 0, 1, 3, 1000]) if world.journal else None
        world.clock.note("coordinator", f"DIES, and the journal loses {lost} records")
        world.checks.coordinator_died(lost)
        if lost:
            del world.journal.records[-lost:]
        coordinator.exit(abruptly=choose([False, True]))
        world.restart_coordinator()

    kinds = [*[actions.RecordStep] * 2, actions.RecordRun, actions.ReduceInline, None]
    if coordinator.alive:
        coordinator.doom(choose(kinds), world.random.randrange(6), die)


HARMLESS = [coordinator_is_killed, coordinator_is_killed, coordinator_restarts, coordinator_freezes]
"""If one of these is the only fault, callers see nothing but a delay."""
