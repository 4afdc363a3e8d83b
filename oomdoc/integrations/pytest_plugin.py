"""`@pytest.mark.limit_gpu_memory("2GiB")` and `pytest --oomdoc-gpu NAME`. docs/gate-ci.md describes them.

Every pytest run loads this file, so it imports the rest only once a marked test or the flag is there.
"""

from __future__ import annotations

import pytest

from oomdoc.integrations.pytest_marker import CHILD_PLUGIN, MARKER, marked


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("oomdoc")
    group.addoption(
        "--oomdoc-gpu",
        metavar="NAME",
        help=f"run the tests marked {MARKER} on a virtual card, such as 'RTX 3090'. `oomdoc gpus` lists the names",
    )
    group.addoption(
        "--oomdoc-allow-network", action="store_true", help="let the tests on that card reach servers and daemons"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f'{MARKER}("2GiB"): fail the test if its tensors take more GPU memory than that')
    if _is_sent_elsewhere(config):
        from oomdoc.integrations.pytest_virtual import VirtualCard

        config.pluginmanager.register(VirtualCard(config))


def pytest_collection_finish(session: pytest.Session) -> None:
    if marked(session) and not _is_sent_elsewhere(session.config):
        from oomdoc.integrations.pytest_limits import Limits

        session.config.pluginmanager.register(Limits())


def _is_sent_elsewhere(config: pytest.Config) -> bool:
    return config.getoption("oomdoc_gpu") is not None and not config.pluginmanager.has_plugin(CHILD_PLUGIN)
