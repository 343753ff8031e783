"""`trainmem watch`: keep a record of an unedited job, and check each of its resumes."""

# DeepSpeed's launcher hands other machines only the variables with some prefixes, such as PYTHON.
RECORD_VARIABLE = "PYTHON_TRAINMEM_RECORD"
STRICT_VARIABLE = "PYTHON_TRAINMEM_STRICT"  # a folder, for the marks below
ALLOW_VARIABLE = "PYTHON_TRAINMEM_ALLOW"  # in hexadecimal, since a launcher may use a shell
KEEP_VARIABLE = "PYTHON_TRAINMEM_KEEP"  # likewise
EVENTS_VARIABLE = "PYTHON_TRAINMEM_EVENTS"  # likewise: a file, or else
TO_THE_LOG = "-"
ROOT_VARIABLE = "PYTHON_TRAINMEM_ROOT"  # the process that the command became
TRAINER_VARIABLE = "PYTHON_TRAINMEM_TRAINER"  # one that trains, or starts a loader's workers

# The empty files by which the job's processes tell a strict command what they have done.
LOOKED = "looked"  # seen an update, or a load after which there was nothing left to train
ENDED = "ended"  # ended the job
STRICT_STATUS = 4
