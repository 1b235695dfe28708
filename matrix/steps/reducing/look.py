"""Say what each earlier stage wrote."""

import os
from pathlib import Path

from .tool import answer

if __name__ == "__main__":
    stages = Path(os.environ["MATRIX_IN"]).iterdir()
    answer(**{stage.name: sorted(path.name for path in stage.iterdir()) for stage in stages})
