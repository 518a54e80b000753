"""What the server tells its operator: metrics, the log and traces."""
