"""A new measurement. Each value of its rows has an entry for each repeat, on either engine."""

import torch

import trainmem as tm
from trainmem.measure.results.result import Result
from trainmem.measure.runner.driver import measure
from trainmem.measure.runner.measurement import Cost, Measurement
from trainmem.report.page import Finding, Section


class Swap(Measurement):
    """The distance between training on A then B, and on B then A."""

    name = "swap"

    def __init__(self, histories):
        self.histories = histories

    def rows(self, run):
        (ab,) = run.train(run.train([run.start], "a"), "b")
        (ba,) = run.train(run.train([run.start], "b"), "a")
        (apart,) = run.engine.compare([(ab, ba)])
        return [{"metric": metric, "distance": values} for metric, values in apart.items()]

    def cost(self, drawn, trained):
        return Cost(steps=2 * len(drawn["a"]) + 2 * len(drawn["b"]), probes=2, states=4)

    def settings(self):
        return {}


class SwapResult(Result):
    measurement, value, title = "swap", "distance", "Order"

    @property
    def summary(self):
        return self.summarised(self.frame, ["metric"], "distance")

    def brief(self):
        return self.summary

    def findings(self):
        return [Finding("How far apart?", self.phrase(self.summary.iloc[0]), self.scope())]

    def sections(self):
        return [Section("Distances", table=self.summary), self.controls_section()]


model = torch.nn.Linear(4, 3)
learner = tm.Learner(model, torch.optim.SGD(model.parameters(), lr=0.1))
rows = torch.utils.data.TensorDataset(torch.randn(300, 4), torch.randint(3, (300,)))
options = {"seeds": None, "repeats": 4, "engine": "batched", "out": None}
print(measure(SwapResult, Swap(tm.histories.rows(rows)), learner, [torch.randn(9, 4)], **options))
