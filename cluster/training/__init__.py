"""`outrider train-draft` outside the ranks: the data, the clock and the files."""
