"""Training of drafters, by `outrider train-draft` and while serving."""
