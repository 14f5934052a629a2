"""Quality control from a journal: confirmations, model comparisons, master checks, drift and gauge studies."""
