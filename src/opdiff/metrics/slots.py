"""The arrays through which Python and the kernels speak: what each position means."""

TILE = 4096  # elements at most
PITCH = TILE + 80  # between arrays in the scratch; a power of two would make them evict each other
TILE_ROWS = 16
FAINT = 1e-6  # float16 keeps almost nothing of smaller values
WALK_AT = 10 * PITCH * 8  # bytes into the scratch, after the tiles: the kernel's copy of the walk
COPY_AT, COPY_BYTES = WALK_AT + (1 << 14), 1 << 17  # and after that, a piece of a copy
SCRATCH_BYTES = COPY_AT + COPY_BYTES
FLOAT32_SAFE = 1e15  # squares of larger values overflow a tile's sum

# Phases of a kernel call.
RESET, FIRST, SECOND, SLICES = 1, 2, 4, 8
EQUALITY = 16  # with FIRST: only count the unequal elements

# A request, which goes on with two sides. The kernel walks slabs BEGIN to END. READ and COMPARE
# are the addresses of pread and memcmp.
PHASES, BEGIN, END, TOTALS, SCRATCH, READ, COMPARE, COPY_COUNT, ACTUAL = range(9)
# A side. FILE is -1 if the caller has filled the BUFFER. FORM is 0 for float32 tiles, 1 for
# float64 tiles, or the address of the low bits that float64 lacks of 64-bit integers.
BUFFER, GATHER, FORM, ITEM_BYTES, FILE, OFFSET, SIDE_FIELDS = range(7)
REFERENCE = ACTUAL + SIDE_FIELDS
COPIES = REFERENCE + SIDE_FIELDS  # a file and an offset for each that should equal the actual side

# A walk is its rank, then these fields for each axis. The last two axes are tiled.
# WHOLE is cut into slabs of BOX. The kernel sets the EXTENT and START of the one that it is in.
# Index i of an axis lies at i // block * outer + i % block * inner in a side's buffer.
EXTENT, START, WHOLE, BOX, FLAT_STRIDE, PROFILE, BINS, BIN_SHIFT = range(8)
ACTUAL_STEPS, REFERENCE_STEPS, AXIS_FIELDS = 8, 11, 14
BLOCK, OUTER, INNER = range(3)
# Then, for each side, the number of stored axes down to the one along which a read runs, and
# these fields for each. One with no AXIS (-1) is read whole, and STEP is then its extent.
AXIS, STEP, FILE_STRIDE, BUFFER_STRIDE, STORED_FIELDS = range(5)

# Totals. First the settings.
SCALE, RELATIVE_FLOOR, SATURATION, MASK_LEVEL, UNDERFLOW = range(5)
# Sums of the first pass.
COUNT, DROPPED, DIFFERING, MISMATCHES, SATURATED, NAN_A, NAN_R, INF_A, INF_R = range(5, 14)
SUM_A, SUM_R, SUM_ABS_D, SUM_DD, SUM_RR, SUM_DR, SUM_RELATIVE, NONZERO, SUM_LOST = range(14, 23)
COPIED_BYTES = 23  # those that proved to be the same in a copy, over all copies
# Sums of the second pass, which needs the first one's means and ranges.
CENTRED_A, CENTRED_R, CENTRED_AA, CENTRED_RR, CENTRED_AR = range(24, 29)
SUM_P, SUM_Q, SUM_P_MINUS_Q, SUM_P_LOG, SUM_LOCAL_ERROR = range(29, 34)
# Maxima. Minima are kept negated, so that all merge alike.
MAX_A, NEG_MIN_A, MAX_R, NEG_MIN_R, MAX_RELATIVE, MAX_LOST, PEAK, NEG_FIRST_MISMATCH = range(34, 42)
# The worst element, whose fields move together.
MAX_D, WORST_AT, WORST_A, WORST_R = range(42, 46)
# Written, not accumulated.
CENTRE_A, CENTRE_R = range(46, 48)
WORST_SLICE, WORST_DENSE_SLICE, SLICE_FIELDS = 48, 53, 5  # axis, bin, count, sum dd, sum rr
PROFILES = 58  # from here, for each axis: dd, rr and non-zero references, each for every bin

SUMS = slice(COUNT, MAX_A)
SECOND_SUMS = slice(CENTRED_A, MAX_A)
MAXIMA = slice(MAX_A, MAX_D)
WORST = slice(MAX_D, CENTRE_A)
