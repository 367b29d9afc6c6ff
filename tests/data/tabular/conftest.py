from functools import partial

import pytest

from tests.helpers.table_files import load_content


@pytest.fixture
def load_table(tmp_path):
    """Return `load_content` for the test's temporary directory."""
    return partial(load_content, tmp_path)
