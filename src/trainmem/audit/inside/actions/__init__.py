"""What a run does to the script's state: snapshot, repair, replay and measure."""
