"""What each rank runs under `distrt verify`: the user's script, with its values recorded.

python -m distrt_launch._verify_rank FOLDER STEPS PERTURBATION (script.py | -m module) [arguments]
"""

import functools
import json
import sys
from pathlib import Path

from . import _runner


def _main() -> None:
    from distrt._verification.perturbation import Perturbation
    from distrt._verification.rank import run

    folder, steps, perturbation, *program = sys.argv[1:]
    fields = json.loads(perturbation)
    script = functools.partial(_runner._execute, program)
    run(script, Path(folder), int(steps), fields and Perturbation(*fields))


if __name__ == "__main__":
    _main()
