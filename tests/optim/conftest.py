from tests.checkpoint.conftest import folder  # noqa: F401
