"""Result objects, the run folder, plots and the page. Knows tables, not models."""
