"""A journal in memory, which gives back what the real one would."""

from gradnet.protocol.actions import RecordRun
from gradnet.protocol.coordinator.run_selector import Past


class Journal:
    def __init__(self, retain_steps):
        self.records = []
        self._kept = max(retain_steps, 2)

    def read(self):
        run, steps = None, {}
        for record in self.records:
            if isinstance(record, RecordRun):
                steps = steps if run and run.run_id == record.run_id else {}
                run = record
            else:
                steps[record.delivery.commit.step] = record
        if not steps:
            return None
        past, last = Past(run, [], []), steps[max(steps)]
        for number in sorted(steps)[-self._kept :]:
            delivery, entry = steps[number].delivery, steps[number].entry
            if past.deliveries and past.deliveries[-1].commit.digest != delivery.commit.previous:
                past.deliveries.clear()
            if number < last.retained_from:
                delivery = delivery._replace(payload=None)
            past.deliveries.append(delivery)
            past.entries.extend([entry] if entry else [])
        return past
