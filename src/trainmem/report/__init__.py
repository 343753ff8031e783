"""The base of every result: text, tables, plots and the page."""
