"""What can go wrong. Each fault takes the world and the peer that it hits."""

FAULTS = []


def fault(function):
    FAULTS.append(function)
    return function


def _a_while(world):
    """Shorter or longer than either timeout."""
    return world.random.uniform(0.1, 2.0)


@fault
def crash(world, peer):
    peer.exit()


@fault
def leave(world, peer):
    peer.run(peer.leave)


@fault
def freeze(world, peer):
    seconds = _a_while(world)
    peer.hinder(seconds)
    peer.freeze(seconds)


@fault
def restart_while_the_old_process_lingers(world, peer):
    world.add_peer(peer.name, peer.member.handed + 1 if peer.member else None)


@fault
def reset_control_channel(world, peer):
    peer.hinder()
    peer.control.reset()


@fault
def stall_control_channel(world, peer):
    seconds = _a_while(world)
    peer.hinder(seconds)
    peer.control.stall(seconds)


@fault
def reset_streams(world, peer):
    """Again and again for a while, so that retries break too."""

    def reset():
        for stream in filter(None, (peer.stream, peer.fetch)):
            stream.reset()

    seconds = world.random.choice([0.0, 0.5])
    peer.hinder(seconds)
    for beat in range(1 + int(seconds / 0.025)):
        world.clock.at(world.clock.now + beat * 0.025, reset)


@fault
def stall_streams(world, peer):
    seconds = _a_while(world)
    peer.hinder(seconds)
    for stream in filter(None, (peer.stream, peer.fetch)):
        stream.stall(seconds)


@fault
def compute_slowly(world, peer):
    peer.extra_compute = _a_while(world)


@fault
def give_up_waiting(world, peer):
    peer.hinder()
    peer.run(peer.give_up_waiting)


@fault
def send_non_finite(world, peer):
    peer.poisoned = True


@fault
def send_another_layout(world, peer):
    peer.layouts.reverse()


@fault
def another_peer_joins(world, peer):
    if len(world.living) < 6:
        world.add_peer()


@fault
def coordinator_pauses(world, peer):
    """Only briefly: pauses that outlast `heartbeat_timeout` make peers give it up."""
    seconds = world.random.uniform(0.1, 0.5)
    world.coordinator.freeze(seconds)
    for other in world.living:
        other.hinder(seconds)


@fault
def reducer_runs_out_of_memory(world, peer):
    world.coordinator.reducer.out_of_memory = True
