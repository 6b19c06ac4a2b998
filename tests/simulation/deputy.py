"""A reducer away from the coordinator, which takes its orders as `gradnet.reducer.remote` does."""

from gradnet.protocol import messages as m
from gradnet.protocol.planning.routes import bearer_of, proof_for
from tests.simulation.reducer import FakeReducer

PHASES = ("assigned", "summing", "reduced", "surrendering", "dismissed")
"""The last follows a commit, as a rule, and comes before the reducer has heard of that."""


class RemoteReducer:
    def __init__(self, world, node):
        self.reducer = FakeReducer(world, node, self._report)
        self.reducer.on_piece = lambda: self._reach("summing")
        self.upload = None
        """That of its share's result to the coordinator."""
        self._world = world
        self._node = node
        self._welcome = None
        self._members = m.ValidTickets((), 0)
        self._pipes = {}

    def use(self, welcome):
        self._end()
        self._welcome, self._members = welcome, m.ValidTickets((), 0)

    def receive(self, message):
        match message:
            case m.Assign():
                self._end()
                self.reducer.begin(message)
                self._node.after(self._welcome.stall_timeout / 5, self._watch, message)
                self._reach("assigned")
            case m.UploadShare(step, attempt) if self.reducer.under_way(step, attempt):
                self._upload_share(self.reducer.order)
            case m.Unassign():
                self._end()
                self._reach("dismissed")
            case m.ValidTickets():
                self._members = message
                self._pipes = {pipe: caller for pipe, caller in self._pipes.items() if pipe.open}
                for pipe, caller in self._pipes.items():
                    if not self._admits(caller):
                        pipe.reset()

    def caller_of(self, ticket):
        caller = bearer_of(self._welcome.channel_id, ticket) if self._welcome else None
        return caller if caller is not None and self._admits(caller) else None

    def accept_pipe(self, end, ticket, plan):
        """Without a plan it is a probe."""
        if (caller := self.caller_of(ticket)) is None:
            end.close()
            return
        end.send(proof_for(self._welcome.channel_id, caller))
        if plan:
            self._pipes[end] = caller
            self.reducer.accept(end, caller, plan)

    def _admits(self, caller):
        return caller > self._members.newest or caller in self._members.nodes

    def _reach(self, phase):
        if traps := self._world.traps[phase]:
            traps.pop()(self._node)

    def _end(self):
        if self.upload:
            self.upload.close()
        self.upload = None
        self.reducer.end()

    def _report(self, report):
        result = self.reducer.result
        if reduced := isinstance(report, m.ShareReduced):
            self._reach("reduced")
        if not isinstance(report, m.UploadComplete):
            self._node.tell(report)
        if reduced and self.upload:
            self.upload.send(result)

    def _watch(self, order):
        if self.reducer.order is order:
            self.reducer.progress(self._welcome.stall_timeout / 5)
            self._node.after(self._welcome.stall_timeout / 5, self._watch, order)

    def _upload_share(self, order):
        if self.upload:
            self.upload.close()
        coordinator, key = self._world.coordinator, (order.step, order.attempt)
        accept, link = coordinator.collector.accept, self._welcome.channel_id
        upload = self.upload = self._world.network.connect(
            self._node, coordinator, accept, link, key
        )
        upload.on_data = lambda _: upload.close()
        upload.on_close = lambda: self._node.tell(m.ShareFailed(*key, (), "it can't be sent"))
        self._reach("surrendering")
        if self.reducer.result:
            upload.send(self.reducer.result)
