"""When a gap between two runs is more than rounding. Gaps are L2 distances in one update."""

# Half of float32's digits. Rounding grows as it passes through a network, but not this far. So a
# generator whose whole effect on the gradients is smaller only stands in for rounding.
ROUNDING = 2.0**-11.5
LAST_BITS = 4  # machine epsilons, which is more than that in a type of 16 bits

# A gap counts if it is this many times the largest that two resumes showed. The largest of a few
# updates is often exceeded by chance, but hardly ever several times over. The rounding of a step
# varies less than that of a gradient, since it is bounded by the weights' last bit.
TIMES_THE_NOISE = {"gradients": 4, "buffers": 4, "average": 4, "weights": 3}

# Now and then a rounding flips a ReLU or a maximum, and one update's gradients jump. So a gap
# must also come at once, come again within this many updates, or be large.
AGAIN_WITHIN = 2
LARGE = 0.05  # of the tensors' norm; one flipped unit of many moves them less
KINKS = 6  # so many gaps that each look like a flip, with the loss unmoved, are no chance
LARGE_FOR_WEIGHTS = 10  # times their limit, since their norm dwarfs any one step

# Other dropout masks move the gradients by about a quarter of their norm. Under more noise than
# this, that would go unnoticed.
TOO_NOISY = 0.25 / TIMES_THE_NOISE["gradients"]

# Two resumes may round alike and training not, so a gap of a few last bits never counts.
ROUNDINGS_IN_A_SUM = 16  # machine epsilons, for a sum that is taken in another order
MOST_IN_A_SUM = 0.02  # of its norm; in bf16, sixteen epsilons would excuse real faults
FLIPPED_IN_A_WEIGHT = 16  # elements of one tensor whose last bit may differ

# The largest relative gaps that rounding opens between two losses that have been equal so far.
LOSS_IN_FLOAT32 = ROUNDING
LOSS_IN_LESS = 0.03  # half precision, or a GPU's TF32
# In less, a confident model's few rows may round further. So a gap is only certain if it is also
# this share of the usual change of the loss from one batch to the next.
LOSS_IN_SCATTER = 0.5
# After that, a gap counts if it is this many times the largest so far. See the benchmark of alarms.
LOSS_JUMP = 30

# A value within this part of the right one's norm came from the checkpoint in some lossy form.
# Blocks of 8 bits lose about a hundredth, and a value that was never saved is off by all of it.
NEARLY_RIGHT = 0.05
