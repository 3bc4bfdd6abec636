"""Target models, built from shared layers."""
