"""Sizes past which input is refused. Each is far above what real files hold."""

MIB = 1 << 20

HEADER_BYTES = 2 * MIB
HEADER_ENTRIES = 1 << 15  # tensors and attributes of one operator
MESSAGE_BYTES = 2048 * MIB - 1  # protobuf's own limit, which binds v1 dumps
RANK = 32
ELEMENTS = 1 << 40
GRAPH_BYTES = 2048 * MIB
REPORT_BYTES = 8192 * MIB  # that of a million operators has 4 GiB
NESTING = 100
TEXT_BYTES = 256 * MIB
