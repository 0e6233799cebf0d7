"""The benchmark. Run it with scripts/bench; docs/performance.md gives the method."""

import argparse
import json
from pathlib import Path

from .cases import CASES
from .chart import draw
from .rig import Rig


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of: {', '.join(CASES)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="also write every measurement to this file")
    parser.add_argument("--chart", type=Path, help="draw the `tree` case into this SVG file")
    parser.add_argument("--binary", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--scratch", type=Path, required=True, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")

    results = {}
    with Rig(arguments.binary, arguments.scratch) as rig:
        print(rig.describe(), flush=True)
        for name in arguments.cases or CASES:
            print(f"\n## {name}: {CASES[name].__doc__}", flush=True)
            results[name] = CASES[name](rig, arguments.rounds)
            if arguments.json:
                arguments.json.write_text(json.dumps(results, indent=2))
            if arguments.chart and name == "tree":
                arguments.chart.write_text(draw(results[name]))


main()
