"""What every measurement needs: the driver, the journal, controls and the choice of engine."""
