"""Create the input files of tests."""


def write_file(path, content, **save_options):
    """Write bytes or a PIL image to `path`, creating its parent directories."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, bytes):
        path.write_bytes(content)
    else:
        content.save(path, **save_options)
