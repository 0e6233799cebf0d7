"""Inspect's own tests of a sandbox provider."""

import pytest
from images import DEBIAN
from inspect_ai.util._sandbox.self_check import *

from longshore.integrations.inspect_ai import LongshoreSandboxEnvironment as Provider


@pytest.fixture
async def sandbox_env(no_leak):
    await Provider.task_init("check", DEBIAN)
    environments = await Provider.sample_init("check", DEBIAN, {})
    yield environments["default"]
    await Provider.sample_cleanup("check", DEBIAN, environments, False)
    await Provider.task_cleanup("check", DEBIAN, True)
