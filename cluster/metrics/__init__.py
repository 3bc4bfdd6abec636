"""What an operator sees: Prometheus metrics, the log and traces."""
