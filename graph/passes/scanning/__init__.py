"""`scan_layers`: runs repeated blocks as one `lax.scan`.

The pass only marks the blocks, so that other passes still see every layer. When the graph is
compiled, `pairing` says whether a block repeats the one before, `layers` joins such blocks into
runs, and `stacks` lays out their weights. `running` traces one block of each run, as the body.
"""

from .layers import Layers, scan_layers, scanned_schedule
from .running import run_scanned
from .stacks import Stacks, Unstacked

__all__ = ["Layers", "Stacks", "Unstacked", "run_scanned", "scan_layers", "scanned_schedule"]
