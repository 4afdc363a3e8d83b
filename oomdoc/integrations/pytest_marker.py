"""The names that the parts of the pytest plugin share."""

from __future__ import annotations

import pytest

MARKER = "limit_gpu_memory"
CHILD_PLUGIN = "oomdoc.integrations.pytest_child"


def marked(session: pytest.Session) -> list[pytest.Item]:
    return [item for item in session.items if item.get_closest_marker(MARKER)]
