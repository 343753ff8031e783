"""`trainmem watch`: keep a record of an unedited job, and check each of its resumes."""

RECORD_VARIABLE = "TRAINMEM_WATCH_RECORD"
STRICT_VARIABLE = "TRAINMEM_WATCH_STRICT"
STRICT_STATUS = 4
