"""The initializer `train.start=best`, which selects among other initializers by a short training trial."""

import copy
import math
import time
from collections.abc import Callable

import torch

from ifsgen.config import validate_range
from ifsgen.runtime.loop import Stage
from ifsgen.training.initializers.base import Start, scale_time_limit
from ifsgen.training.schedules import TrapezoidSchedule
from ifsgen.training.task import Task

MAX_INITIALIZER_COUNT = 64
# A trial is scored on its second half, which must contain more than one loss.
MIN_TRIAL_STEPS = 4
MAX_TRIAL_STEPS = 10**6
# A trial is much shorter than training, so it multiplies the learning rate by this factor.
TRIAL_LEARNING_RATE_FACTOR = 2


class BestOf(Start):
    """An initializer that trains briefly from each of several initializers, and keeps the result with the least loss.

    Only the candidates' `apply` runs. Their `finish` does not.

    Args:
        task: The block and the data.
        initializers: The candidates. Their trials use the same random batches.
        trial_step_count: The number of training steps in a trial.
    """

    def __init__(self, task: Task, initializers: list[Start], trial_step_count: int) -> None:
        super().__init__(task)
        validate_range("the number of train.start.of", len(initializers), 1, MAX_INITIALIZER_COUNT)
        validate_range("train.start.steps", trial_step_count, MIN_TRIAL_STEPS, MAX_TRIAL_STEPS)
        self.initializers = initializers
        self.trial_step_count = trial_step_count

    def initialize_stage(self, stage: Stage, prepare_first_step: Callable[[], None], seconds: float | None) -> None:
        # Each candidate has two phases with equal time limits: its initialization and its trial.
        phase_seconds = scale_time_limit(seconds, self.time_fraction / len(self.initializers) / 2)
        initial_state = copy.deepcopy(stage.state_dict())

        losses = []
        trained_states = []
        for initializer in self.initializers:
            stage.load_state_dict(initial_state)
            self.task.cluster_assignments = None
            initializer.apply(phase_seconds)
            prepare_first_step()
            losses.append(self._run_trial(stage, phase_seconds))
            trained_states.append(copy.deepcopy(stage.state_dict()))

        best_index = int(torch.tensor(losses, dtype=torch.float64).nan_to_num(nan=math.inf).argmin())
        stage.load_state_dict(trained_states[best_index])

    @torch.enable_grad()
    def _run_trial(self, stage: Stage, seconds: float | None) -> float:
        """Train for `trial_step_count` steps or for `seconds`, and return the mean loss over the last steps."""
        deadline = math.inf if seconds is None else time.perf_counter() + seconds
        schedule = TrapezoidSchedule(fall=1)

        losses = []
        for step in range(self.trial_step_count):
            # The objective receives a progress of 1, so that it uses its final settings without annealing.
            # "contest" labels the random stream that all trials share.
            losses.append(stage.backward(step, 1, self.task.create_generator("contest", step)))
            schedule_factor = schedule(step, step / self.trial_step_count)
            stage.optimiser.step(TRIAL_LEARNING_RATE_FACTOR * stage.learning_rate * schedule_factor)
            stage.after_step()
            if time.perf_counter() > deadline:
                break

        scored_step_count = math.ceil(self.trial_step_count / 2)
        return float(torch.stack(losses[-scored_step_count:]).mean())
