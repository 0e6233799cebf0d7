import re
import sys

from rig import REPO, run


def test_the_manuals_programs_run(no_leak):
    page = (REPO / "docs/frameworks.md").read_text()
    programs = re.findall(r"^```python\n(.*?)^```$", page, re.MULTILINE | re.DOTALL)
    assert [run(sys.executable, "-c", program) for program in programs] == ["", "", "42"]
