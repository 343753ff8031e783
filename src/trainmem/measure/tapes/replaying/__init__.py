"""The Learner whose batches are tapes."""
