import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parent))  # for halo_reference, which the benchmarks use too
