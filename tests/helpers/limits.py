"""Temporary resource limits for the test process, on POSIX systems."""

from contextlib import contextmanager


@contextmanager
def set_resource_limit(name, value):
    """Set the soft limit `name`, such as `"RLIMIT_AS"`, to `value` inside the `with` block."""
    import resource

    resource_id = getattr(resource, name)
    soft_limit, hard_limit = resource.getrlimit(resource_id)
    resource.setrlimit(resource_id, (value, hard_limit))
    try:
        yield
    finally:
        resource.setrlimit(resource_id, (soft_limit, hard_limit))
