"""Find which lost state makes a resume differ, by resuming with suspects put back."""
