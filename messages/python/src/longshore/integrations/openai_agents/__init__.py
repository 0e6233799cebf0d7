"""A sandbox client for openai-agents.

options = LongshoreSandboxClientOptions(image="python:3.13")
RunConfig(sandbox=SandboxRunConfig(client=LongshoreSandboxClient(), options=options))
"""

from ._client import LongshoreSandboxClient
from ._session import LongshoreSandboxSession
from ._state import LongshoreSandboxClientOptions, LongshoreSandboxSessionState

__all__ = [
    "LongshoreSandboxClient",
    "LongshoreSandboxClientOptions",
    "LongshoreSandboxSession",
    "LongshoreSandboxSessionState",
]
