"""From one pass over a whole text, with no cache, to a graph that runs on any stretch of it."""

from pippin.graph.decoder import Decoder
from pippin.graph.passes.history import find_histories
from pippin.graph.passes.manual_attention import replace_manual_attention
from pippin.graph.passes.mixing import require_tokenwise
from pippin.graph.passes.norms import fuse_rms_norms
from pippin.graph.passes.simplify import fuse_rotations
from pippin.graph.passes.tables import tabulate_positions


def make_incremental(decoder: Decoder) -> None:
    """Raises `Refused` unless tokens then affect each other only through ops that have state."""
    fuse_rms_norms(decoder.graph)
    fuse_rotations(decoder)
    find_histories(decoder)
    replace_manual_attention(decoder)
    require_tokenwise(decoder)
    tabulate_positions(decoder)
