"""An adapter, which makes a new kind of object part of the state."""

from trainmem.state.carriers import Key
from trainmem.state.snapshot import capture, restore
from trainmem.state.values import copied


class QueueAdapter:
    def __init__(self, queue, owner):
        self.queue, self.key = queue, Key("other", owner)

    def read(self):  # may alias the live object; capture copies it
        return {self.key: self.queue}

    def write(self, values):  # in place, and from a copy, as states share their values
        self.queue[:] = copied(values[self.key])


negatives = [1, 2]
adapters = [QueueAdapter(negatives, "negatives")]
before = capture(adapters)
negatives.append(3)
restore(adapters, before)
assert negatives == [1, 2]
print(negatives)
