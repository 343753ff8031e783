"""A column of measurements, such as losses or rewards, analysed without bins."""
