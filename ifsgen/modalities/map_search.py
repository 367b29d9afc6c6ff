"""The search for affine maps that precedes building the model, because it determines the number of maps."""

import time
from collections.abc import Callable

import numpy as np

from ifsgen.config import Config
from ifsgen.latent.encoded_dataset import EncodedDataset
from ifsgen.runtime.distributed import broadcast_object, get_rank
from ifsgen.runtime.loop import Session
from ifsgen.runtime.storage import SEARCH_RESULT_FILE
from ifsgen.systems.affine import AffineMaps
from ifsgen.systems.deterministic import Deterministic
from ifsgen.systems.words import extract_affine_maps
from ifsgen.training import CollageStage
from ifsgen.training.initializers.affine_search import AffineSearch, PrecomputedMaps, get_search_options

STAGE_NAME = "search"  # stored in metrics.jsonl
MIN_TRAINING_SECONDS = 0.01  # the time that training gets even if the search has used the whole budget


def has_affine_maps(stage: CollageStage) -> bool:
    """Return whether `stage` trains affine maps that are drawn independently of the state, or their mean."""
    block = stage.block.get_core()
    return extract_affine_maps(block.block if isinstance(block, Deterministic) else block) is not None


def is_affine_search(stage: CollageStage) -> bool:
    """Return whether `stage` trains an affine system that a search initializes."""
    return has_affine_maps(stage) and isinstance(stage.initializer, AffineSearch)


def needs_map_count(config: Config, stage: CollageStage, data: EncodedDataset) -> bool:
    """Return whether `stage` is an affine search for which neither `config` nor the data gives the number of maps."""
    return is_affine_search(stage) and "experts" not in config.model and not data.metadata["maps"]


class MapSearch:
    """Finds the fewest affine maps whose invariant distribution fits the training latents.

    Rank 0 searches. The result is stored in the run directory, so that a resumed run does not search again.

    Args:
        config: The settings before the defaults of the model were resolved.
        data: The encoded training data.
        session: The running job.
    """

    should_polish = True  # whether the maps are refined on the latents after training

    def __init__(self, config: Config, data: EncodedDataset, session: Session) -> None:
        self.config = config
        self.data = data
        self.session = session

    def has_stored_result(self) -> bool:
        """Return whether an interrupted run has finished the search. Every rank must call this."""
        directory = self.session.run_directory
        return broadcast_object(directory is not None and directory.has_file(SEARCH_RESULT_FILE))

    def run(self, build_stage: Callable[[int], tuple[Config, CollageStage]]) -> tuple[Config, CollageStage]:
        """Find the maps, and return the resolved config and the training stage that starts from them.

        Args:
            build_stage: Builds the config and the stage for a given number of maps.
        """
        maps = self._load_or_find_maps()
        config, stage = build_stage(len(maps.offset))
        stage.initializer = PrecomputedMaps(stage.task, maps, should_polish=self.should_polish)
        return config, stage

    def find_maps(self) -> AffineMaps:
        """Run the search, and return the maps in the latent space."""
        from ifsgen.inverse import fit_maps_to_points

        options = get_search_options(self.config, self.get_time_limit(AffineSearch.time_fraction))
        return fit_maps_to_points(self.data.latents, **options)

    def get_time_limit(self, fraction: float) -> float | None:
        """Return `fraction` of `train.seconds`, or `None` if there is no time limit."""
        seconds = self.config.train.seconds
        return None if seconds is None else fraction * seconds

    def get_remaining_seconds(self) -> float | None:
        """Return the part of `train.seconds` that the search has not used, or `None` if there is no time limit."""
        if self.config.train.seconds is None:
            return None
        durations = [row["seconds"] for row in self.session.history if row["stage"] == STAGE_NAME]
        elapsed_seconds = durations[-1] if durations else 0
        return max(MIN_TRAINING_SECONDS, self.config.train.seconds - elapsed_seconds)

    def _load_or_find_maps(self) -> AffineMaps:
        from ifsgen.inverse.packing import pack_maps, unpack_maps

        directory = self.session.writable_directory
        if self.has_stored_result():
            return unpack_maps(broadcast_object(directory.read_array(SEARCH_RESULT_FILE) if directory else np.empty(0)))

        self.session.emit_status("searching for the affine maps; the search stops as soon as they fit.")
        start_time = time.perf_counter()
        packed_maps = broadcast_object(pack_maps(self.find_maps()) if get_rank() == 0 else np.empty(0))
        elapsed_seconds = round(time.perf_counter() - start_time, 3)
        self.session.record_metrics({"stage": STAGE_NAME, "step": 0, "seconds": elapsed_seconds, "progress": 1.0})
        if directory:
            directory.write_array(SEARCH_RESULT_FILE, packed_maps)
        return unpack_maps(packed_maps)
