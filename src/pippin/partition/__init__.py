"""Cuts a captured graph into Core ML segments, and the calls between them that it refuses."""

from pippin.partition.cutting import partition
from pippin.partition.host import Host
from pippin.partition.result import Partition, Segment
from pippin.partition.summary import Split, log_refusals

__all__ = ["Host", "Partition", "Segment", "Split", "log_refusals", "partition"]
