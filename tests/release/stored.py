"""What `make_fixtures.py` wrote with each release."""

import io
import lzma
import pickle
from pathlib import Path

from graph import migrate

STORED = {
    path.parent.name: pickle.loads(lzma.decompress(path.read_bytes()))
    for path in sorted(Path(__file__).parent.glob("*/stored.pickle.xz"))
}


def migrated(data):
    return migrate.load(io.BytesIO(data))
