"""The Learner, and the engines that branch its training."""
