"""coremltools' protobuf classes.

Protobuf keeps one class per message type, so the user's coremltools sees the same ones.
"""

from typing import Any, TypeAlias

from pippin.package.private_import import coremltools_part

Message: TypeAlias = Any

FeatureTypes_pb2 = coremltools_part("proto.FeatureTypes_pb2")
MIL_pb2 = coremltools_part("proto.MIL_pb2")
Model_pb2 = coremltools_part("proto.Model_pb2")
