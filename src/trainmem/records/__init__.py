"""The recorder, complete checkpoints of a Learner, and the diff of two records or checkpoints."""
