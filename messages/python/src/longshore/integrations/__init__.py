"""Longshore as the sandbox of other frameworks. Each module needs the extra of its name."""
