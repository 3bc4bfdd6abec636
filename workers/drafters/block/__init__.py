"""Block drafters, which guess all the next tokens in one pass: DFlash, DFlash 2 and DSpark."""
