"""Two values and their positions for each group of four weights."""
