"""Read training data into a `Dataset`, split it, and write samples back in the same form.

Read the modules in this order:

1. `dataset`: `Dataset`, which every reader returns, and `labels`, its optional class labels.
2. `data_source`: `DataSource`, which pairs a reader with the `data.*` settings that it takes.
3. `registry`: `load`, which runs the source that `data=` names, and `register_source`, which adds a source.
   `builtin_sources` lists the sources that come with ifsgen.
4. The readers: `arrays` (Python objects, .npy and .npz), `tabular/`, `point_clouds` (with `ply`), `images/` and
   `fractal_image/`.
5. `splitting`: the training and held-out rows.
6. `writing`: sample files.

`limits` holds the size limits, and `formatting` the helpers for messages. Importing this package imports neither
torch, pandas, pyarrow nor scikit-learn: each reader imports them when it runs.
"""

from ifsgen.data.arrays import add_labels, from_array
from ifsgen.data.data_source import DataSource, resolve_data_path
from ifsgen.data.dataset import Dataset, compute_fingerprint
from ifsgen.data.fractal_image.reader import is_fractal_image
from ifsgen.data.registry import load, register_source
from ifsgen.data.splitting import compute_default_held_out_fraction, split_rows
from ifsgen.data.tabular.schema import Schema
from ifsgen.data.writing import SAMPLE_SUFFIXES, write_samples

__all__ = [
    "SAMPLE_SUFFIXES",
    "DataSource",
    "Dataset",
    "Schema",
    "add_labels",
    "compute_default_held_out_fraction",
    "compute_fingerprint",
    "from_array",
    "is_fractal_image",
    "load",
    "register_source",
    "resolve_data_path",
    "split_rows",
    "write_samples",
]
