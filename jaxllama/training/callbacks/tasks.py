"""Scores `eval.tasks` during training."""

from dataclasses import dataclass

from jaxllama.training.callbacks.periodic import Periodic
from jaxllama.training.callbacks.protocol import RunView
from jaxllama.training.task_scorer import TaskScorer


@dataclass
class Tasks(Periodic):
    scorer: TaskScorer

    def run(self, view: RunView) -> None:
        for line in self.scorer.lines(view.step, view._weights):
            view._write(line)
