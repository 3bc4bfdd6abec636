"""Sleep mode: a rank gives its GPU memory to a trainer on the same card, and takes it back."""
