"""The initializer `train.start=run`, which continues from a finished run."""

from ifsgen.errors import IfsgenError
from ifsgen.runtime.storage import MODEL_FILE, RunDirectory
from ifsgen.training.initializers.base import Start
from ifsgen.training.task import Task


class SavedRun(Start):
    """An initializer that loads the final weights from the run directory `train.from_run`."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        if task.config.train.from_run is None:
            raise IfsgenError("train.start=run needs the directory of a finished run; add train.from_run=DIR.")
        self.run_directory = RunDirectory(task.config.train.from_run)

    def apply(self, seconds: float | None) -> None:
        with self.run_directory.guard_read(MODEL_FILE):
            state_dict, _ = self.run_directory.read_tensors(MODEL_FILE)
            self.task.system.load_state_dict(state_dict)
