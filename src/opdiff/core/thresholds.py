"""Every number that decides a verdict, with its reason.

`python -m benchmarks.thresholds` doubles and halves each, and shows whether a test then fails.
"""

import math

# --- For any evidence ---

# The error of a few elements can be this many times the usual by chance: see `by_chance`.
CHANCE = 3.0
# Fewer elements than this show no pattern.
TELLING = 16
# One figure is clearly beyond another, and not just by noise, if it is this many times as large.
CLEARLY = 4.0
# From this relative error, a tensor holds other values, and not the same ones with noise.
GROSS = 0.25
# A part is most of its whole from this share.
MAJORITY = 0.5
# A value whose error is this many times the median was changed by a choice, and not by noise.
JUMP = 30.0

# --- Own error against its floor ---

# An operator is wrong if its own error is more than this many floors. On a GPU, healthy modules
# stayed under 1.5 and the weakest planted fault stood at 4.3. The one real Ascend output that we
# have is 1.7 times as far off as ideal rounding.
FLOORS = 3.5
# From this many floors, the error alone accuses. Below it, a cause or harm must bear it out. On a
# GPU, healthy gradients of an LSTM reached 7.7, and planted noise with no cause began at 9.6.
CERTAIN_FLOORS = 8.5
# This many operators of one type that keep to their floor show that the device's kernel does.
MANY_PEERS = 12
# Error of one sign is a fault from this many floors. Rounding to the nearest value has no sign.
ONE_SIDED_FLOORS = 1.0
# The same, where most operators of its type err to that side too: their drift adds up.
POOLED_FLOORS = 0.5
# The draws that measure a floor are this much larger than real rounding, and their effect is scaled
# back. So a value that is merely close to a kink or a threshold shows that it can cross it.
MAGNIFIED = 4

# --- The floor, and the replays around it ---

# A replay with no reference is borne out by a later error that is up to this many times smaller.
# Pooling and sums average an error away.
FADING = 12.0
# A mean of n errors leans by chance, by up to this many floors over the root of n.
CHANCE_BIAS = 1.5
# No element's floor is under this share of the median noise: a few draws can be small by chance.
LEAST_NOISE_SHARE = 0.5
# Two opposite draws move a smooth result by opposite amounts. If their sum is over this share of
# the larger move, the operator made a choice there.
TIE_ASYMMETRY = 0.5
# A draw that moves a Softmax by this share of its largest value has as good as changed its choice.
SOFTMAX_JUMP = 0.25
# An element that ties let range over this share of the result's size is hardly checked.
LOOSE_RANGE = 0.25
# The reference computes something other than a replay from this many floors. Its constants were
# never rounded, so this is four times FLOORS.
MISFIT_FLOORS = 14.0
# Two boxes' overlap may be off by this many rounding steps, from its few sums and products.
OVERLAP_STEPS = 3.5
# Operators of one type show a common bias only if there are this many, if their mean bias is this
# many standard errors, and if more than this share of them is then wrong.
FEWEST_PEERS = 4
PEERS_STANDARD_ERRORS = 3.0
WRONG_PEERS_SHARE = 0.5
# A slice is worth a second sample if its relative error is this many times its tensor's, beyond
# chance. Even noise stays under it.
ODD_SLICE = 1.2

# --- Steps and tolerances ---

# The rounding step of float32 arithmetic. It is 256 times that of the dtype, because a sum of a
# million terms in another order, or a fast exp, differs by that much.
FLOAT32_STEP = 2.0**-16
# The step of int8 codes, relative to a tensor's usual values.
INT8_STEP = 2.0**-6

# The relative error that a whole healthy network may accumulate. docs/internals/benchmarks.md has
# the worst that was measured.
FLOAT32_TOLERANCE = 2e-3
FLOAT16_TOLERANCE = 0.03
BFLOAT16_TOLERANCE = 0.15
INT8_TOLERANCE = 0.4
# That is for any tensor, as a healthy int8 ResNet-50 has inner ones that are 30% off. A model's
# output may be as far off as in bfloat16, which also keeps 8 bits.
INT8_RESULT_TOLERANCE = 0.15
# A part of a tensor may be this many times as far off as the whole, as error is uneven.
PART = 4.0
# A gain or an offset may be this share of the error allowed, as rounding seldom adds up to one.
BIAS_SHARE = 0.25
# In tolerances: one element's error, over its own size plus the tensor's. It grows where a
# network has a few very large activations.
PEAK = 30.0
# An element whose error is this many times the typical one is no part of the noise.
TOWERS = 200.0


# --- Growth of error, where there is no replay ---

# How much a sound operator can multiply its inputs' error. Convolutions reach 7, where large
# weights cancel.
GROWTH = 12.0
# The same, where the type bounds it, or the result has just left the tolerance.
GRADUAL_GROWTH = 3.0
# An inherited gain or offset may grow this many times: a square doubles it.
BIAS_GROWTH = 2.0
# One element's error may grow this many times as much as the whole's, as nothing averages it.
PEAK_GROWTH = 2.0
# The rounding steps that an operator may add by itself, in the values that it keeps inside.
OWN_ROUNDINGS = 12.0
# The same, for one that only moves values, and so rounds once.
COPY_ROUNDINGS = 3.0
# In one element, those roundings may be this many times as large as in the whole.
ROUNDING_PEAK = 12.0
# A gap of this many operators is a network, and may use the whole tolerance.
LONG_GAP = 16
# From this many elements, a product's noise averages out of its gain and its mean.
BIAS_ELEMENTS = 256
# Zeros that make over this share of an error are no noise, which would move the other values too.
ZEROS_ALONE = 11 / 12
# A sum is zero by construction if it is this share of what unrelated terms would add up to.
CANCELLED = 0.01

# --- Ties and random numbers ---

# Ties are rare. If they can change more than this share of a tensor, they are no excuse.
FLIPPED = 0.1
# Another choice picks among like values, so its largest is at most this many times the reference's.
CHOICE_PEAK = 2.0
# Ties explain an error if they leave under this share of its square.
UNTIED_SHARE = 0.25
# An error is a gain, which no choice makes, if no element's is this many times the typical one,
EVEN_ERROR = 16.0
# and the cosine is above this. Unrelated values also fit a gain, of about 0.
GAIN_COSINE = 0.75
# Another draw moves the values by more than this share of their size, and their mean and spread by
# less.
DRAW_CHANGE = 0.125
# In tolerances: the share of an error that may be rounding, where zeros are all the rest of it.
NOISE_BESIDE_ZEROS = 0.5
# No detection has more fields: a box, a score, a class and their place in the batch. So a longer
# axis counts detections.
DETECTION_FIELDS = 8

# --- Overwritten memory ---

# Faint changes in more than this share of a tensor come from another step, and not a stray write.
ALL_OVER = 0.125
# A tensor is known by its values if it has more distinct ones than this. Masks look alike.
VARIED_VALUES = 16

# --- Statistics dumps ---

# How far a norm in a statistics dump may be off, for each element. PyTorch's norm of 50 million
# float32 values, on a CPU, is 0.4% too small; this allows 1.2%.
NORM_DRIFT = 2.0**-32
# A norm in a statistics dump is a suspect from FLOORS floors, and wrong from this many, or more
# if it has few rows. In 262 healthy bfloat16 comparisons the worst stood at 4.4, and a later one
# of six tokens at 7.
NORM_FLOORS = 5.0
# A gradient's norm may be off by this much: its terms cancel, so rounding alone can rescale it.
GRADIENT_GAIN = 0.25
# A few huge values that move pull the later norms along, by this share of their own change.
EXTREME_PULL = 0.5
# A wrong norm may have begun at a suspect among this many last results: about one layer.
ONSET_CALLS = 16

# --- Two ports of one model ---

# A common factor on all gradients is a loss scale if it is a power of two, from this one on. A
# smaller one is more likely a wrong count of micro-batches or ranks.
LEAST_LOSS_SCALE = 128
# A row of a quantised weight may be off by this share of its largest value. Rounding to int8 leaves
# 0.2%, and to float8 about 1%.
QUANTISED_ROW = 1 / 40

# --- A model's output, as its user reads it ---

# In tolerances: one column may be this much worse than the whole, as error is uneven.
COLUMN_TOLERANCES = 4.0
# A shorter column is small by chance too often to be judged, unless there are no more than this.
COLUMN_LENGTH = 16
# An output with no more columns holds a quantity in each, such as pressure or a box's width.
QUANTITIES = 8
# A quantity that is smaller than the others' rounding is lost from this relative error. Less may
# be their noise, leaking in.
WEAK_COLUMN_ERROR = 0.25
# A fill value or a mean that is this many times the rest hides the rest's error.
DWARFS = 4.0
# The roundings that a network may add up in a quantity's mean. Samples may be nearly alike, so
# their spread alone is no measure.
ROUNDINGS_OF_A_MEAN = 14.0
# Noise changes a few close decisions. More than this share of them spoils the results.
CHANGED_DECISIONS = 0.1
# A sound operator is blamed for a spoiled result only if it holds this share of the result's error,
HARM_SHARE = 0.25
# and made that error: it is the first to round, or its inputs' error grew this many times.
HARMFUL_GROWTH = 4.0
# Two boxes are one detection from this intersection over union, as in PASCAL VOC.
SAME_BOX = 0.5
# Shorter rows can have a length of 1 without being embeddings, as directions and rotations do.
EMBEDDING_WIDTH = 16

# --- Hidden precision, and habits of a device ---

# A precision or a habit that the files do not state needs this many operators that show it. One
# alone is the suspect itself.
WITNESSES = 2
# Rounding makes noise, of which a gain or an offset is less than this share.
NOISE_BIAS = 0.5
# Half of the values that were rounded to a float type need its last bit. With fewer than this
# share, they were rounded more coarsely, and only happen to fit it.
LAST_BIT_SHARE = 0.25
# A product whose factors were rounded to bfloat16 is at least this far off, and one in TF32 is not.
BFLOAT16_PRODUCT = 8.5e-4
# Values are dequantised codes if at least this many distinct ones lie on an even grid,
LATTICE_LEVELS = 16
# each within this share of a step.
OFF_LATTICE = 1 / 16
# Flushing float16's subnormal values does no harm in a tensor this many times their size.
FLUSH_HARMLESS = 16.0

# --- Faults in a part of a tensor ---

# In tolerances: one slice of any tensor may be this far off, for its own size.
SLICE = 8.0
# Zeros stand in place of values if the largest such value is this many tolerances of the tensor,
LOST_SIZE = 2.0
# and they make this share of its error.
LOST_SHARE = 0.5
# An error is named as a gain if the gain is this many times all the rest of it.
GAIN_ALONE = 3.0

# --- Quantised codes ---

# Where both sides hold codes, a layer may be this many times as far off as the usual layer before.
CODE_NOISE = 3.0
# A fitted scale may be off by this many times the bias, or squared error, that its codes inherited.
FIT_BEND = 2.0
# A code this many times the usual distance from the fitted line is left out of the next fit.
FIT_OUTLIER = 4.0
# Codes hide a ReLU if their fitted zero lies within this share of their range from the least code,
RELU_ZERO = 1 / 8
# and this share of the reference's values lies further below that code than zero lies above it.
RELU_CUT = 1 / 16

# --- A running PyTorch step ---

# `check` does not agree if unchecked operators did more than this share of the step's work. Fused
# attention does more in most transformers, and a stray operator such as a loss does far less.
UNCHECKED_WORK = 0.1

# --- Long training runs ---

# The steps before one, which show how noisy a figure is there. Drift changes little in so few.
STEPS_BEFORE = 16
# A fault lasts at least this many steps. A spike of the loss, which drift can time otherwise,
# is over sooner.
STEPS_AFTER = 5
# A size has jumped if it stays this many standard deviations of the steps before from their mean,
JUMP_SPREADS = 6.0
# and at least this far. A CPU's norm of a large tensor can be 0.4% off.
LEAST_SHIFT = 0.01
# Drift can change a tensor's size by this many times the weights' median error.
DRIFT_GAIN = 2.0
# Two runs do not agree if their mean losses differ by more than this share, whatever the reason.
LOSSES_APART = 0.1

# --- Causes ---

# A cause takes the place of a simpler one only if it leaves under this share of that one's error.
BETTER = 0.75
# A cause may leave this share of the squared error in the elements that it speaks of. One that
# leaves more describes a part of the error, and is not its reason.
UNEXPLAINED_SHARE = 0.5
# No more values than this fit a line, an order or a byte pattern by chance.
FIT_BY_CHANCE = 3
# An error of up to this many rounding steps is what a few roundings make.
SLIGHT_STEPS = 3.5
# Rounding to one side leans by up to this many steps. More than that is a wrong gain.
LEANING_STEPS = 2.0
# A value that is up to this many times below a type's limit may overflow too: in a sum of a few,
# or in a kernel that stops short of the limit.
NEAR_LIMIT = 16.0
# Wrong values in more than this share of a tensor are error all over, and no region.
REGION = 0.6
# A channel or a range of inputs is wholly wrong if under this share of it is right, by chance.
RIGHT_AMID_WRONG = 1 / 16
# At the end of a wrong run, the elements that look right may be this many times its length's root.
RIGHT_AT_AN_END = 0.25
# Wrong channels are a fault of those channels if they are at most this share of all,
FEW_CHANNELS = 0.25
# and this share of their elements is wrong.
WRONG_IN_CHANNEL = 0.25
# Wrong elements are isolated if they number at most this many times the root of all.
SPIKES = 0.25


def by_chance(count: float) -> float:
    """How much a limit widens for a figure that rests on `count` elements."""
    return 1 + CHANCE / math.sqrt(max(count, 1))
